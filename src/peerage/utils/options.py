"""Dataclass fields with help text and bounds, from which the command-line flags are generated."""

import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any, Literal, get_args, get_origin

# These limits exceed what any machine can run. Smaller sizes are checked against a memory estimate.
MAX_DIMENSION = 2**24
MAX_EXPERTS = 2**40
_MAX_ELEMENTS = 2**56


def define_option(
    default: Any, help_text: str, *, minimum: float = -math.inf, maximum: float = math.inf
) -> Any:
    """Return a dataclass field with help text and inclusive bounds in its metadata."""
    return dataclasses.field(
        default=default, metadata={"help_text": help_text, "minimum": minimum, "maximum": maximum}
    )


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def convert_lists_to_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """Convert the lists in parsed flags or JSON to tuples, which a frozen dataclass stores."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def check_options(options: Any, *, unused: Container[str] = ()) -> None:
    """Raise if a value or a tuple item is outside its choices or bounds. `unused` fields have no maximum."""
    for field in dataclasses.fields(options):
        value, minimum = getattr(options, field.name), field.metadata["minimum"]
        maximum = math.inf if field.name in unused else field.metadata["maximum"]
        if get_origin(field.type) is Literal and value not in get_args(field.type):
            raise ValueError(
                f"{format_flag(field.name)} must be one of {', '.join(get_args(field.type))}, not {value!r}"
            )
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, float) and not math.isfinite(item):
                raise ValueError(f"{format_flag(field.name)} must be finite, not {item}")
            if isinstance(item, int | float) and not minimum <= item <= maximum:
                bound = f"at least {minimum}" if item < minimum else f"at most {maximum}"
                raise ValueError(f"{format_flag(field.name)} must be {bound}, not {item}")


def check_product(options: Any, names: Sequence[str]) -> None:
    """Raise if the product of the fields `names` could overflow a tensor's size in bytes."""
    if math.prod(getattr(options, name) for name in names) > _MAX_ELEMENTS:
        factors = " × ".join(f"{format_flag(name)} {getattr(options, name)}" for name in names)
        raise ValueError(f"{factors} must be at most {_MAX_ELEMENTS}")
