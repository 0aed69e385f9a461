"""Train a language model on your text."""

import argparse
import dataclasses
import logging
import shlex
import time
from typing import Any, Literal

from peerage.cli.parsing import add_config_argument, add_options, get_default_output_directory, merge_options
from peerage.cli.printing import log_to_stdout, print_text
from peerage.data.options import ReaderOptions
from peerage.runs.config import TrainConfig
from peerage.runs.option_files import get_option_types
from peerage.runs.presets import PRESET_SHAPE_OPTIONS, PRESETS
from peerage.runs.recipe import PRODUCT_KEY_OPTIONS

_DEFAULT_PRESET = "laptop"
_SAMPLE_TOKENS = 120

OPTION_TYPES = get_option_types(TrainConfig) | {"out": str, "preset": Literal[*PRESETS]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="output directory (default: runs/DATE-TIME)")
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        help=f"preset that sets the defaults of the model and training flags (default: {_DEFAULT_PRESET})",
    )
    add_config_argument(parser)
    parser.add_argument("--resume", action="store_true", help="resume the run in --out with its saved config")
    add_options(parser, TrainConfig())


def run_command(config_path: str | None, resume: bool, **flags: Any) -> None:
    from peerage.cli.progress import TrainingProgress
    from peerage.distributed.process_groups import join_process_group
    from peerage.loading import load
    from peerage.runs.training_run import TrainingRun
    from peerage.training.pretraining import run_pretraining
    from peerage.utils.collectives import get_world
    from peerage.utils.devices import retain_freed_memory

    options = merge_options(config_path, OPTION_TYPES, **flags)
    out, preset = options.pop("out", None), options.pop("preset", None)
    if resume and out is None:
        raise ValueError("--resume requires --out, the directory of the run")
    config = _resolve_config(out if resume else None, preset, options)
    retain_freed_memory()
    with join_process_group(config.device, config.timeout), TrainingProgress(config.steps) as progress:
        world = get_world()
        is_main_process, is_single_process = world.rank == 0, world.size == 1
        # All ranks name the default directory after the clock of rank 0.
        training_run = TrainingRun(
            out or get_default_output_directory(world.all_gather_int(int(time.time()))[0])
        )
        try:
            with log_to_stdout("peerage", logging.INFO if is_main_process else logging.ERROR):
                model = run_pretraining(config, training_run, resume=resume, on_metrics=progress.update)
        except KeyboardInterrupt:
            if not is_main_process:
                raise SystemExit(130) from None
            raise
    if not is_main_process:
        return
    # Loading memory-maps the checkpoint, so the unsharded tables need no allocation.
    unsharded_model = model if is_single_process else load(training_run.path)
    prompt = "" if config.data else "def"
    sample = unsharded_model.complete(prompt, _SAMPLE_TOKENS, temperature=0.8, top_p=0.95, seed=config.seed)
    print_text(f"\nGenerated sample:\n{prompt}{sample}\n\nSaved the run to {training_run.path}")
    print_text(f"To generate text: peerage generate {shlex.quote(str(training_run.path))} --prompt TEXT")


def _resolve_config(resume_directory: str | None, preset: str | None, options: dict[str, Any]) -> TrainConfig:
    """Apply `options` to the config of the run in `resume_directory`, the preset or the --init-from run."""
    from peerage.runs.training_run import TrainingRun

    if resume_directory is not None:
        training_run = TrainingRun(resume_directory)
        # A run that was killed before writing its config restarts from the flags. A missing directory is an
        # error unless --preset, --data or --init-from is given.
        can_restart = preset or options.keys() & {"data", "init_from"} or training_run.path.exists()
        if training_run.exists() or not can_restart:
            config = training_run.read_config()[0].replace(**{"shards": None} | options)
            if preset:
                shape = {name: getattr(PRESETS[preset], name) for name in PRESET_SHAPE_OPTIONS}
                training_run.check_same_config(config.replace(**shape | options))
            return config
    if options.get("init_from") is not None and not preset:
        source_config, _ = TrainingRun(options["init_from"]).read_config()
        reset_options: dict[str, Any] = {"shards": None}
        if "data" in options:  # These options describe the source's data.
            reset_options |= dataclasses.asdict(ReaderOptions()) | {"validation_data": ()}
        return source_config.replace(**reset_options | options)
    if options.keys() & PRODUCT_KEY_OPTIONS:  # The default layer would ignore them.
        options = {"ffn": "peer"} | options
    return PRESETS[preset or _DEFAULT_PRESET].replace(**options)
