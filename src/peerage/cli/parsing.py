"""Argument parsing, with flags generated from the fields of a config dataclass."""

import argparse
import dataclasses
import time
from collections.abc import Container, Iterable
from typing import Any, Literal, NoReturn, get_args, get_origin

from peerage.cli.printing import escape_control_characters
from peerage.runs.config import OFFLOAD_HELP
from peerage.runs.option_files import read_option_file
from peerage.utils.options import convert_lists_to_tuples, format_flag


class CommandParser(argparse.ArgumentParser):
    """Reports errors in one line. Abbreviations are disabled, because a new flag could make one ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(
            2, f"{self.prog}: error: {escape_control_characters(message, one_line=True)} (see --help)\n"
        )


def add_options(parser: argparse.ArgumentParser, defaults: Any, *, exclude: Container[str] = ()) -> None:
    """Add a flag for each field of `defaults` not in `exclude`. Only passed flags appear in the result."""
    for field in dataclasses.fields(defaults):
        if field.name in exclude:
            continue
        default, help_text = getattr(defaults, field.name), field.metadata["help_text"]
        if default not in (None, ()):
            default_text = " ".join(map(str, default)) if isinstance(default, tuple) else default
            help_text += f" (default: {default_text})"
        parser.add_argument(
            format_flag(field.name),
            default=argparse.SUPPRESS,
            help=help_text,
            **_get_argparse_options(field.type),
        )


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        dest="config_path",
        metavar="FILE",
        help="TOML file whose keys are these flags, or the JSON config of a run; flags override it",
    )


def merge_options(config_path: str | None, option_types: dict[str, Any], **flags: Any) -> dict[str, Any]:
    """Return the options of the file `config_path`, overridden by the `flags` that are not None."""
    file_options = {} if config_path is None else read_option_file(config_path, option_types)
    given_flags = {name: value for name, value in flags.items() if value is not None}
    return file_options | convert_lists_to_tuples(given_flags)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_directory",
        metavar="MODEL",
        help="output directory of train, finetune or quantize, or a Hugging Face model name or directory",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        metavar="TEXT",
        help="PyTorch device, such as cpu or cuda; auto selects CUDA if it is available (default: auto)",
    )


def add_offload_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--offload-tables", action="store_true", help=OFFLOAD_HELP)


def check_prompts(prompts: Iterable[str]) -> None:
    """Raise if a prompt has surrogates, as which Python decodes the invalid bytes of an argument."""
    if any("\ud800" <= character <= "\udfff" for character in "".join(prompts)):
        raise ValueError("--prompt must be valid UTF-8")


def get_default_output_directory(timestamp: float | None = None) -> str:
    """Return the default `--out` directory for `timestamp`, or for the current time."""
    return f"runs/{time.strftime('%Y%m%d-%H%M%S', time.localtime(timestamp))}"


def _get_argparse_options(annotation: Any) -> dict[str, Any]:
    """Return the `add_argument` keyword arguments that parse a value of type `annotation`."""
    origin, type_arguments = get_origin(annotation), get_args(annotation)
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is Literal:
        return {"choices": type_arguments}
    if origin is tuple:
        return {**_get_argparse_options(type_arguments[0]), "nargs": "+", "action": "extend"}
    if origin is not None:  # `X | None`.
        return _get_argparse_options(type_arguments[0])
    return {"type": annotation, "metavar": {int: "N", float: "X", str: "TEXT"}[annotation]}
