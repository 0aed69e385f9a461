"""A streaming reader for JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterator
from typing import Any

from peerage.data.fields import FieldValues, MissingFieldError, match_field
from peerage.data.files import DataFile
from peerage.data.options import ReaderOptions
from peerage.data.text_stream import READ_SIZE, TextStream, open_text

# Concatenated files can have a byte-order mark before any record.
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
# An error this near the end of the buffer may be due to a partial token, such as `-Infinit` or `\ud83d\ud`.
_MAX_PARTIAL_TOKEN_LENGTH = 16
MAX_LEADING_RECORDS_WITHOUT_FIELD = 1000


def read_json_values(file: DataFile, options: ReaderOptions) -> FieldValues:
    """Yield the text field of each object. A string in an array is itself the text.

    Spark and others omit null fields, so a missing field is null unless it is missing from the first records.
    """
    text_field, has_field, first_error = options.text_field, False, None
    with open_text(file, options) as stream:
        for index, (line_number, record, is_in_array) in enumerate(iterate_json_records(stream)):
            if isinstance(record, dict):
                if (field := match_field(text_field, record)) is not None:
                    has_field = True
                elif not has_field:
                    location = f"{file}, line {line_number}"
                    first_error = first_error or MissingFieldError(location, text_field, record)
                    if index >= MAX_LEADING_RECORDS_WITHOUT_FIELD:
                        break
                yield line_number, record.get(field)
            elif is_in_array and isinstance(record, str | None):
                yield line_number, record
            else:
                raise ValueError(
                    f"{file}, line {line_number}: expected a JSON object, not {type(record).__name__}"
                )
    if first_error and not has_field:
        raise first_error


def iterate_json_records(stream: TextStream) -> Iterator[tuple[int, Any, bool]]:
    """Yield each top-level value, or each item of a top-level array, as `(line_number, value, is_in_array)`.

    Memory use is proportional to the largest value.
    """
    decode, skip_separators = json.JSONDecoder().raw_decode, _SEPARATORS.match
    buffer, position, line_number, is_in_array = "", 0, 1, False
    counted_position = 0  # `line_number` is the line of this position.
    while True:
        position = skip_separators(buffer, position).end()  # type: ignore[union-attr]
        line_number += buffer.count("\n", counted_position, position)
        counted_position, error = position, None
        if position < len(buffer):
            if buffer[position] == ("]" if is_in_array else "["):
                position, is_in_array = position + 1, not is_in_array
                continue
            try:
                record, position = decode(buffer, position)
            except (ValueError, RecursionError) as decode_error:
                error = decode_error
            else:
                yield line_number, record, is_in_array
                continue
        # Doubling the buffer keeps the time linear in the size of a long record.
        can_continue = error is None or _may_be_truncated(error)
        if not can_continue or not (chunk := stream.read(max(READ_SIZE, len(buffer) - position))):
            break
        buffer, position, counted_position = buffer[position:] + chunk, 0, 0
    if error or is_in_array:
        reason = getattr(error, "msg", error) or "the array has no closing bracket"
        raise ValueError(
            f"{stream.file}, line {line_number}: expected one JSON object on each line, "
            f"or an array of objects ({reason})"
        ) from error


def _may_be_truncated(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < _MAX_PARTIAL_TOKEN_LENGTH
    )
