"""Errors about arguments, which a caller can restate in its own argument names."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class ArgumentError(ValueError):
    """An invalid argument. In `template`, each `{name}` becomes `name=value`, or `--flag value` for a flag.

    ```python
    raise ArgumentError("{k} exceeds {num_experts}", k=26, num_experts=25)
    ```
    """

    def __init__(self, template: str, /, **values: object) -> None:
        super().__init__(template)
        self.values = values
        self.display_names = {name: name for name in values}

    def __str__(self) -> str:
        arguments = {
            name: f"{display_name}{' ' if display_name.startswith('--') else '='}{self.values[name]!r}"
            for name, display_name in self.display_names.items()
        }
        return self.args[0].format_map(arguments)


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument of the wrong type."""


@contextmanager
def rename_arguments(names: Mapping[str, str]) -> Iterator[None]:
    """Make an `ArgumentError` from this block use the caller's `names[name]` for each argument `name`."""
    try:
        yield
    except ArgumentError as error:
        error.display_names = {name: names.get(old, old) for name, old in error.display_names.items()}
        raise


def check_counts(**counts: int) -> None:
    """Raise unless each keyword argument is a positive integer."""
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral):
            raise ArgumentTypeError(f"{{{name}}} must be an integer", **{name: count})
        if count < 1:
            raise ArgumentError(f"{{{name}}} must be at least 1", **{name: count})
