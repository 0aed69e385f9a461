"""TensorBoard and Weights & Biases, which receive a copy of a run's metrics."""

import dataclasses
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from peerage.runs.config import FinetuneConfig, TrainConfig
from peerage.runs.metrics import Metrics, MetricsCallback
from peerage.utils.extras import import_extra
from peerage.utils.files import write_text_atomically


def check_trackers(config: TrainConfig | FinetuneConfig) -> None:
    """Raise if a tracker that `config` enables is not installed, or has no credentials."""
    if config.tensorboard:
        import_extra("tensorboard", "tensorboard", "--tensorboard")
    if config.wandb:
        with _use_wandb() as wandb:
            if wandb.setup().settings.mode in ("online", "shared"):
                wandb.login()


def open_trackers(
    stack: ExitStack, directory: Path, config: TrainConfig | FinetuneConfig, start_step: int
) -> list[MetricsCallback]:
    """Open the trackers that `config` enables until `stack` closes, and return their callbacks."""
    callbacks = []
    if config.tensorboard:
        callbacks.append(stack.enter_context(open_tensorboard(directory, start_step)))
    if config.wandb:
        callbacks.append(stack.enter_context(open_wandb(directory, config)))
    return callbacks


@contextmanager
def open_tensorboard(directory: Path, start_step: int) -> Iterator[MetricsCallback]:
    """Yield a function that writes event files below `directory`. Events after `start_step` are purged."""
    from torch.utils.tensorboard import SummaryWriter

    def write_scalars(metrics: Metrics) -> None:
        for name in metrics.keys() - {"step"}:
            writer.add_scalar(name, metrics[name], metrics["step"])

    with SummaryWriter(directory / "tensorboard", purge_step=start_step + 1) as writer:
        yield write_scalars


@contextmanager
def open_wandb(directory: Path, config: TrainConfig | FinetuneConfig) -> Iterator[MetricsCallback]:
    """Yield a function that logs to the W&B run of `directory`, which a resumed run continues."""
    id_path = directory / "wandb-id.txt"
    if not id_path.exists():
        write_text_atomically(id_path, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex)
    with _use_wandb() as wandb:
        settings = wandb.setup().settings
        wandb_run = wandb.init(
            project=settings.project or "peerage",
            name=settings.run_name or directory.resolve().name,
            id=id_path.read_text(encoding="utf-8").strip(),
            resume="allow" if settings.mode == "online" else None,
            dir=os.environ.get("WANDB_DIR") or directory,
            config=dataclasses.asdict(config),
            allow_val_change=True,
            settings={"console": "off"},  # Capturing stderr would disable the progress bar.
        )
    # W&B's own step cannot decrease, but a resumed run repeats the steps after its checkpoint.
    wandb_run.define_metric("*", step_metric="step")
    try:
        yield wandb_run.log
    except BaseException:
        wandb_run.finish(exit_code=1)
        raise
    wandb_run.finish()


@contextmanager
def _use_wandb() -> Iterator[Any]:
    wandb = import_extra("wandb", "wandb", "--wandb")
    try:
        yield wandb
    except wandb.Error as error:
        raise ValueError(f"--wandb: {error} (WANDB_MODE=offline logs without an account)") from error
