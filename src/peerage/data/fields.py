"""Selection of the text field among the fields of a record."""

from collections.abc import Collection, Iterator
from typing import Any

# What a record reader yields: each record's line or row number, and the value of its text field.
type FieldValues = Iterator[tuple[int, Any]]

_MAX_LISTED_FIELDS, _MAX_LISTED_LENGTH = 12, 40


class MissingFieldError(ValueError):
    def __init__(self, location: str, text_field: str, fields: Collection[str]) -> None:
        names = [name[:_MAX_LISTED_LENGTH] for name in fields][:_MAX_LISTED_FIELDS]
        super().__init__(f"{location}: no field {text_field!r} among {names}; select one with --text-field")


def match_field(text_field: str, fields: Collection[str]) -> str | None:
    """Return the field named `text_field`, or else the only one that differs in case and outer whitespace."""
    if text_field in fields:
        return text_field
    matches = {field for field in fields if field.strip().casefold() == text_field.strip().casefold()}
    return matches.pop() if len(matches) == 1 else None


def select_field(location: str, text_field: str, fields: Collection[str]) -> str:
    """Return `match_field(text_field, fields)`, or raise an error that starts with `location`."""
    if (field := match_field(text_field, fields)) is None:
        raise MissingFieldError(location, text_field, fields)
    return field
