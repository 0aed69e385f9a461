"""The lifecycle of any run: resuming, stepping, logging, validating, checkpointing and interruption."""

import logging
import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from peerage.runs.checkpoint import restore_checkpoint, save_checkpoint
from peerage.runs.checkpoint_history import CheckpointHistory
from peerage.runs.config import FinetuneConfig, TrainConfig, compute_lr_factor
from peerage.runs.metrics import Metrics, MetricsCallback, MetricsLog
from peerage.runs.trackers import check_trackers, open_trackers
from peerage.runs.training_run import ResumableRun
from peerage.utils.collectives import get_world, is_main_process

logger = logging.getLogger(__name__)

_LOG_INTERVAL = 10


class TrainingJob(ABC):
    """The steps of pretraining or finetuning. A checkpoint stores `saved_module` and `optimizer`."""

    config: TrainConfig | FinetuneConfig
    saved_module: nn.Module
    optimizer: Optimizer
    step_tokens: int  # The number of tokens that a step predicts, summed over all processes.
    ideal_step_seconds: float | None = None  # The duration of a step at the devices' peak FLOP/s.

    @abstractmethod
    def run_step(self, step: int) -> Tensor:
        """Run an optimizer step, counted from 1. Return the loss and the gradient norm, on the device."""

    @abstractmethod
    def validate(self, is_last_step: bool) -> Metrics:
        """Return metrics that include `val_loss`."""

    @abstractmethod
    def compute_probe_loss(self) -> float:
        """Return the loss on one sequence, which shows cheaply whether the weights are finite."""

    @abstractmethod
    def describe(self) -> str:
        """Return a summary of the data and the device, for the log."""


def resolve_resume(run: ResumableRun, config: TrainConfig | FinetuneConfig, resume: bool) -> bool:
    """Return whether `run` continues from earlier steps. Raise if it can neither continue nor start."""
    resume = resume and run.exists()
    if resume:
        run.check_same_config(config)
    else:
        run.check_empty(resumable=True)
    if is_main_process():
        check_trackers(config)
    return resume


def run_job(
    job: TrainingJob,
    run: ResumableRun,
    checkpoint_path: Path,
    *,
    resume: bool,
    write_config: Callable[[], None],
    on_metrics: MetricsCallback | None,
) -> None:
    """Lock `run`, restore its checkpoint if it has one, and run the remaining steps.

    `resume` is the result of `resolve_resume`. The main process calls `write_config` once all checks pass.
    """
    with ExitStack() as stack:
        if is_main_process():
            stack.enter_context(run.lock())
        if not resume:
            run.check_empty()
        start_step = 0
        if checkpoint_path.exists():
            start_step = restore_checkpoint(checkpoint_path, job.saved_module, job.optimizer)
        if start_step > job.config.steps:
            raise ValueError(f"{run.path}: checkpoint step {start_step} exceeds --steps {job.config.steps}")
        if not get_world().all_agree(start_step):
            raise ValueError(f"{run.path}: the processes see different checkpoints; use a shared directory")
        log = None
        callbacks: list[MetricsCallback] = []
        if is_main_process():
            write_config()
            log = stack.enter_context(closing(MetricsLog(run.metrics_path, start_step)))
            callbacks = [log.write, on_metrics] if on_metrics else [log.write]
            callbacks += open_trackers(stack, run.path, job.config, start_step)
        logger.info("%s, from step %d", job.describe(), start_step)
        _run_steps(job, checkpoint_path, start_step, log, callbacks)


def _run_steps(
    job: TrainingJob,
    checkpoint_path: Path,
    start_step: int,
    log: MetricsLog | None,
    callbacks: Sequence[MetricsCallback],
) -> None:
    config, world, saved_step = job.config, get_world(), start_step
    seconds = log.earlier_metrics[-1]["seconds"] if log and log.earlier_metrics else 0.0
    logged_step, logged_seconds = start_step, seconds
    history = CheckpointHistory(checkpoint_path, config.keep_checkpoints if is_main_process() else 0)
    running_sum: Tensor | float = 0  # It stays non-finite once any step's result is.

    def check_finite(value: float) -> None:
        if not math.isfinite(value):
            checkpoint_status = (
                f"the checkpoint of step {saved_step} is kept" if saved_step else "nothing was saved"
            )
            raise FloatingPointError(
                f"the loss was not finite by step {step}, and {checkpoint_status}; "
                f"try a lower --lr in a new --out"
            )

    with _defer_interrupts() as interrupted:
        for step in range(start_step + 1, config.steps + 1):
            start_time = time.perf_counter()
            result = job.run_step(step)
            running_sum += result.sum()

            is_last_step, should_stop = step == config.steps, any(world.all_gather_int(interrupted.is_set()))
            should_validate = is_last_step or step % config.eval_every == 0
            should_log = should_validate or step == 1 or step % _LOG_INTERVAL == 0
            should_save = is_last_step or should_stop or step % config.checkpoint_every == 0
            if should_log or should_save:
                check_finite(float(running_sum))
            seconds += time.perf_counter() - start_time

            if should_log:
                loss, grad_norm = result.tolist()
                metrics = {"step": step, "loss": loss, "grad_norm": grad_norm, "seconds": round(seconds, 3)}
                metrics |= _compute_step_metrics(job, step, (seconds - logged_seconds) / (step - logged_step))
                logged_step, logged_seconds = step, seconds
                if should_validate:
                    metrics |= job.validate(is_last_step)
                    check_finite(metrics["val_loss"])
                for callback in callbacks:
                    callback(metrics)
            if should_save:
                # The losses so far predate this step's update, which may be the one that diverged.
                check_finite(job.compute_probe_loss())
                if log:
                    log.sync()
                history.keep_checkpoint(saved_step)
                save_checkpoint(checkpoint_path, job.saved_module, job.optimizer, step)
                history.remove_oldest()
                world.barrier()  # torchrun would kill the writer if another rank exited first.
                saved_step = step
            if should_stop or (is_last_step and interrupted.is_set()):
                raise KeyboardInterrupt(
                    f"saved step {step} in {checkpoint_path.parent}; continue with --resume"
                )


def _compute_step_metrics(job: TrainingJob, step: int, step_seconds: float) -> Metrics:
    """Return the learning rate and the throughput. `step_seconds` is the mean over the recent steps."""
    metrics = {
        "lr": job.config.lr * compute_lr_factor(job.config, step),
        "tokens": step * job.step_tokens,
        "tokens_per_second": round(job.step_tokens / step_seconds, 1),
    }
    if job.ideal_step_seconds is not None:
        metrics["mfu"] = job.ideal_step_seconds / step_seconds
    return metrics


@contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into an event, so that the current step can finish and be saved."""
    interrupted = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signum: signal.signal(signum, lambda *_: interrupted.set()) for signum in signals}
    try:
        yield interrupted
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
