"""Teach a Hugging Face model new facts, or finetune the experts of a model on new text."""

import argparse
import shlex
from typing import TYPE_CHECKING, Any

from peerage.cli.parsing import add_config_argument, add_options, get_default_output_directory, merge_options
from peerage.cli.printing import log_to_stdout, print_text
from peerage.runs.config import FinetuneConfig
from peerage.runs.option_files import get_option_types
from peerage.utils.markdown import format_markdown_table

if TYPE_CHECKING:
    from peerage.runs.training_run import FinetuningResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="Hugging Face model name or directory, or an output directory of train or finetune",
    )
    parser.add_argument("--out", metavar="DIR", help="output directory (default: runs/DATE-TIME)")
    add_config_argument(parser)
    parser.add_argument("--resume", action="store_true", help="resume the run in --out with its saved config")
    add_options(parser, FinetuneConfig(), exclude={"model"})


def run_command(config_path: str | None, resume: bool, **flags: Any) -> None:
    from peerage.cli.progress import TrainingProgress
    from peerage.runs.training_run import FinetuningRun
    from peerage.training.finetuning import resolve_config, run_finetuning
    from peerage.utils.devices import retain_freed_memory

    options = merge_options(config_path, get_option_types(FinetuneConfig) | {"out": str}, **flags)
    out = options.pop("out", None)
    if resume and out is None:
        raise ValueError("--resume requires --out, the directory of the run")
    finetuning_run = FinetuningRun(out or get_default_output_directory())
    retain_freed_memory()
    with log_to_stdout("peerage"):
        config = resolve_config(finetuning_run, resume, options)
        with TrainingProgress(config.steps, "background") as progress:
            result = run_finetuning(config, finetuning_run, resume=resume, on_metrics=progress.update)
    _print_result(result, shlex.quote(str(finetuning_run.path)))


def _print_result(result: "FinetuningResult", quoted_path: str) -> None:
    before, after, questions_description, prompt = result
    rows = [[f"{name} text", f"{before[name]:.3f}", f"{after[name]:.3f}"] for name in ("new", "background")]
    print_text(f"\n{format_markdown_table([['loss', 'before', 'after'], *rows])}\n")
    if "recall" in after:
        print_text(
            f"Recall on {questions_description}: {before['recall']:.0%} before, {after['recall']:.0%} after"
        )
    if prompt is None or isinstance(prompt, str):
        flags = f"--prompt {shlex.quote(prompt or 'TEXT')} --max-new-tokens 12"
    else:
        flags = f"--chat --prompt {shlex.quote(prompt[-1].content)}"
    print_text(f"To generate text: peerage generate {quoted_path} {flags} --temperature 0")
