"""The files of `--config`: TOML or JSON whose keys are a command's flags, or the stored config of a run."""

import dataclasses
import difflib
import json
import tomllib
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from peerage.serialization.versions import check_format_version, migrate_training_options

# The keys of a stored config that are no options. `shards` depends on the number of processes.
_STORED_ONLY_KEYS = {"format_version", "text_sha256", "before", "model_crc32", "shards"}
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def get_option_types(*config_classes: Any) -> dict[str, Any]:
    return {
        field.name: field.type
        for config_class in config_classes
        for field in dataclasses.fields(config_class)
    }


def read_option_file(path: str, option_types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in `path`, as the flags would give them. `option_types` has their annotations."""
    values = _parse_file(Path(path).expanduser())
    if "format_version" in values:
        check_format_version(Path(path), values["format_version"])
        values = values if "before" in values else migrate_training_options(values)
        values = {name: value for name, value in values.items() if name not in _STORED_ONLY_KEYS}
    options = {}
    for key, value in _flatten_tables(values):
        if (name := key.removeprefix("--").replace("-", "_")) not in option_types:
            advice = "".join(
                f"; did you mean {match}?" for match in difflib.get_close_matches(name, option_types, 1)
            )
            raise ValueError(f"{path}: unknown option {key!r}{advice}")
        if name in options:
            raise ValueError(f"{path}: {key} is set twice")
        options[name] = _convert_value(f"{path}: {key}", value, option_types[name])
    return options


def _parse_file(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise ValueError(f"{path}: is a directory; for the config of a run, pass {path / 'config.json'}")
    format_name, parser = ("JSON", json) if path.suffix.lower() == ".json" else ("TOML", tomllib)
    try:
        values = parser.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid {format_name} in UTF-8 ({error})") from error
    if not isinstance(values, dict) or not values:
        raise ValueError(f"{path}: contains no options")
    return values


def _flatten_tables(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the keys and values of all tables. The name of a table, such as `[model]`, has no effect."""
    return [
        item
        for key, value in values.items()
        for item in (_flatten_tables(value) if isinstance(value, dict) else [(key, value)])
    ]


def _convert_value(location: str, value: Any, annotation: Any) -> Any:
    origin, type_arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        if value not in type_arguments:
            raise ValueError(f"{location} must be one of {', '.join(type_arguments)}, not {value!r}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_convert_value(location, item, type_arguments[0]) for item in items)
    if types.NoneType in type_arguments:
        return None if value is None else _convert_value(location, value, type_arguments[0])
    if annotation is int and isinstance(value, float) and value.is_integer():  # Such as `steps = 1e5`.
        return int(value)
    if annotation is float and type(value) is int:
        return float(str(value))  # A value beyond the range of a float becomes infinite, as in a flag.
    if type(value) is not annotation:
        raise ValueError(f"{location} must be {_TYPE_NAMES[annotation]}, not {value!r}")
    return value
