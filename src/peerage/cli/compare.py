"""Train models with several feed-forward layer types on one budget, and compare their loss and speed."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any, Literal

from peerage.cli.parsing import add_config_argument, add_options, get_default_output_directory, merge_options
from peerage.cli.printing import log_to_stdout, print_text
from peerage.experiments.config import CompareConfig
from peerage.runs.config import TrainConfig
from peerage.runs.option_files import get_option_types
from peerage.runs.presets import COMPARISON_DEFAULTS, PRESET_SHAPE_OPTIONS, PRESETS

_EXCLUDED_OPTIONS = {"ffn", "init_from", "shards", "timeout"}
_OPTION_TYPES = get_option_types(TrainConfig, CompareConfig) | {"out": str, "preset": Literal[*PRESETS]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="output directory for the runs, results table and plots (default: runs/DATE-TIME)",
    )
    parser.add_argument(
        "--preset", choices=PRESETS, help="preset that replaces the defaults of the model and training flags"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="resume the comparison in --out with its saved options; requires the same --data",
    )
    add_config_argument(parser)
    add_options(parser, CompareConfig())
    add_options(parser, COMPARISON_DEFAULTS, exclude=_EXCLUDED_OPTIONS)


def run_command(config_path: str | None, resume: bool, **flags: Any) -> None:
    from peerage.experiments.compare import read_saved_options, run_comparison
    from peerage.experiments.report import write_report
    from peerage.runs.directories import ComparisonDirectory
    from peerage.utils.devices import retain_freed_memory

    options = merge_options(config_path, _OPTION_TYPES, **flags)
    out, preset = options.pop("out", None), options.pop("preset", None)
    if resume and out is None:
        raise ValueError("--resume requires --out, the directory of the comparison")
    directory = ComparisonDirectory(out or get_default_output_directory())
    if resume and directory.exists():
        shape = {name: getattr(PRESETS[preset], name) for name in PRESET_SHAPE_OPTIONS} if preset else {}
        options = read_saved_options(directory) | {"data": ()} | shape | options
    # The config of a training run has these options too.
    options = {name: value for name, value in options.items() if name not in _EXCLUDED_OPTIONS}
    compare_options = {
        field.name: options.pop(field.name)
        for field in dataclasses.fields(CompareConfig)
        if field.name in options
    }
    base_config = (PRESETS[preset] if preset else COMPARISON_DEFAULTS).replace(**options)
    retain_freed_memory()
    with log_to_stdout("peerage.experiments"), log_to_stdout("peerage.data"):
        results = run_comparison(base_config, CompareConfig(**compare_options), directory, resume=resume)
        table = write_report(directory, results)
    print_text(f"\n{table}\nThe table and the plots are in {directory.path}")
