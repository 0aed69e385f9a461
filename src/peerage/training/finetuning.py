"""`finetune`: resolving its options, and selecting its method."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from peerage.facts.records import is_running_text
from peerage.runs.config import SPARSE_METHOD_OPTIONS, SUBJECT_METHOD_DEFAULTS, FinetuneConfig
from peerage.runs.directories import GraftDirectory
from peerage.runs.metrics import MetricsCallback
from peerage.runs.training_run import FinetuningResult, FinetuningRun, TrainingRun
from peerage.training.loop import resolve_resume
from peerage.training.sparse_finetuning import run_sparse_finetuning
from peerage.utils.options import convert_lists_to_tuples, format_flag

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

logger = logging.getLogger(__name__)

_MAX_FACT_CHARACTERS = 1_000_000


def finetune(
    model: str | os.PathLike[str],
    data: Paths,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    **options: Any,
) -> dict[str, dict[str, float]]:
    """Run `peerage finetune`, and return the metrics `"before"` and `"after"` it.

    They are the losses `"new"` and `"background"`, and `"recall"` if there are questions to measure it on.

    ```python
    metrics = finetune("distilbert/distilgpt2", "facts.txt", "runs/facts")
    print(metrics["after"]["recall"], metrics["after"]["background"])
    ```

    Args:
        model: A Hugging Face model name or directory, a training run, or an earlier result.
        data: The files, directories or globs to train on.
        out: The output directory.
        resume: Continue the run in `out`.
        options: The command's other flags, such as `questions` and `background`.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a name or a directory, not a {type(model).__name__}: save it first")
    options = {name: value for name, value in options.items() if value is not None}
    options |= {"model": str(model), "data": data}
    for name in options.keys() & {"data", "background", "questions", "blocks", "modules"}:
        values = options[name] if isinstance(options[name], list | tuple | range) else [options[name]]
        options[name] = [value if name == "blocks" else os.fspath(value) for value in values]
    run = FinetuningRun(out)
    result = run_finetuning(resolve_config(run, resume, options), run, resume=resume)
    return {"before": result.before, "after": result.after}


def resolve_config(run: FinetuningRun, resume: bool, options: dict[str, Any]) -> FinetuneConfig:
    """Apply `options` to the config of the run to resume, or to the defaults of the method they select."""
    options = convert_lists_to_tuples(options)
    method = options.pop("method", "auto")
    if resume and (run.exists() or "data" not in options):
        saved = run.read_record().config
        return dataclasses.replace(saved, method=saved.method if method == "auto" else method, **options)
    config = FinetuneConfig(method=method, **options)
    if not config.model:
        raise ValueError("MODEL must name the model to finetune")
    if not config.data:
        raise ValueError("--data must name the text to train on")
    if method == "auto":
        reason = _explain_sparse_method(config, options)
        method = "sparse" if reason else "subjects"
        if reason:
            logger.info("Using --method sparse, because %s", reason)
    defaults = SUBJECT_METHOD_DEFAULTS if method == "subjects" else {}
    return FinetuneConfig(method=method, **defaults | options)


def _explain_sparse_method(config: FinetuneConfig, options: dict[str, Any]) -> str | None:
    """Return why `config` needs the sparse method, or None if the subject method can run it."""
    if TrainingRun(config.model).checkpoint_path.exists():
        return f"{config.model} is a training run"
    if (directory := GraftDirectory(config.model)).exists():
        from peerage.hf.graft_files import read_graft_config  # transformers is an optional dependency.

        layer = read_graft_config(directory)[0].layer
        return None if layer == "subject" else f"{config.model} has a graft with layer={layer!r}"
    if names := [name for name in SPARSE_METHOD_OPTIONS if options.get(name) not in (None, ())]:
        return f"only it has {format_flag(names[0])}"
    if is_running_text(config.data, config, _MAX_FACT_CHARACTERS):
        return f"--data has token shards or more than {_MAX_FACT_CHARACTERS:,} characters"
    return None


def run_finetuning(
    config: FinetuneConfig,
    run: FinetuningRun,
    *,
    resume: bool = False,
    on_metrics: MetricsCallback | None = None,
) -> FinetuningResult:
    """Finetune a model in `run`. Invalid input is rejected before anything is written there."""
    resume = resolve_resume(run, config, resume)
    if config.method == "sparse":
        return run_sparse_finetuning(config, run, resume, on_metrics)
    from peerage.training.subject_finetuning import run_subject_finetuning  # It requires transformers.

    return run_subject_finetuning(config, run, resume)
