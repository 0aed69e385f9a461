"""JSON config files with a format version."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peerage.serialization.versions import FORMAT_VERSION, check_format_version
from peerage.utils.files import write_text_atomically
from peerage.utils.options import convert_lists_to_tuples


def write_config_file(path: Path, values: dict[str, Any]) -> None:
    write_text_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n")


def read_config_file[Config](path: Path, build: Callable[..., Config], description: str) -> Config:
    """Return `build(**values)` for the file's values. `description` names the expected content in errors."""

    @contextmanager
    def report_invalid_content() -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            reason = str(error).rpartition("() ")[2]  # A TypeError starts with the name of `build`.
            raise ValueError(f"{path}: is not {description} ({type(error).__name__}: {reason})") from error

    with report_invalid_content():
        values = json.loads(path.read_text(encoding="utf-8-sig"))
        version = values.pop("format_version")
    check_format_version(path, version)
    with report_invalid_content():
        return build(**convert_lists_to_tuples(values))
