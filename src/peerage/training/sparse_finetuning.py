"""Sparse finetuning: training only the table rows that are specific to new text."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from peerage.data.batches import get_training_batch
from peerage.data.corpus import Dataset, check_text_field_is_used, get_tokens, open_dataset, reopen_data
from peerage.evaluation.loss import compute_next_token_loss, evaluate, iterate_windows, sample_evenly
from peerage.facts.recall import measure_recall, read_questions
from peerage.optim import RowAdamW
from peerage.runs.config import FinetuneConfig, compute_lr_factor
from peerage.runs.metrics import Metrics, MetricsCallback
from peerage.runs.training_run import FinetuningRecord, FinetuningResult, FinetuningRun, TrainingRun
from peerage.tables import split_parameters
from peerage.training.background import TokenIds, get_background_tokens
from peerage.training.budget import check_free_memory
from peerage.training.loop import TrainingJob, run_job
from peerage.training.row_selection import TfidfRowSelector
from peerage.training.targets import FinetuneTarget, RunTarget
from peerage.utils.devices import create_autocast_context, select_device
from peerage.utils.progress import ProgressLog

logger = logging.getLogger(__name__)

_MIN_WINDOW_COUNT = 128


def run_sparse_finetuning(
    config: FinetuneConfig, run: FinetuningRun, resume: bool, on_metrics: MetricsCallback | None
) -> FinetuningResult:
    datasets = _open_datasets(config, run.read_record().dataset_fingerprints if resume else ())
    torch.manual_seed(config.seed)
    logger.info("Loading %s", config.model)
    target = open_target(config)
    model = target.model
    questions = read_questions(config.questions, config, model) if config.questions else []
    new_ids = get_tokens(datasets[0], model.tokenizer).ids
    # A lower bound for any architecture: the log-probabilities and their gradient, in float32.
    step_tokens = config.batch_size * _get_context_length(config, model.max_len, new_ids)
    check_free_memory(
        8 * step_tokens * model.tokenizer.vocab_size, model.device, "lower --batch-size or --context"
    )
    background_ids = get_background_tokens(model, config, datasets[1] if config.background else None)
    job = FinetuningJob(config, target, new_ids, background_ids)
    record = FinetuningRecord(
        config,
        tuple(dataset.fingerprint for dataset in datasets),
        job.initial_losses,
        target.source_checksums,
    )
    if resume:
        run.check_same_inputs(record)
        target.check_same_model(run.path)

    def write_config() -> None:
        run.write_record(record)
        target.write_config(run.path)

    def measure() -> dict[str, float]:
        return {"recall": measure_recall(model, questions)} if questions else {}

    before, checkpoint_path = job.initial_losses | measure(), target.get_checkpoint_path(run.path)
    run_job(job, run, checkpoint_path, resume=resume, write_config=write_config, on_metrics=on_metrics)
    return FinetuningResult(before, job.compute_final_losses() | measure(), f"{len(questions):,} --questions")


def _open_datasets(config: FinetuneConfig, saved_fingerprints: Sequence[str]) -> list[Dataset]:
    """Open `--data`, and `--background` if it is given. A new run has no `saved_fingerprints`."""
    datasets = []
    for index, patterns in enumerate(filter(None, (config.data, config.background))):
        open_data = functools.partial(open_dataset, patterns, config)
        is_saved = index < len(saved_fingerprints)
        datasets.append(reopen_data(open_data, saved_fingerprints[index]) if is_saved else open_data())
        logger.info("%s", datasets[-1].describe())
    if not saved_fingerprints:
        check_text_field_is_used(config.text_field, [dataset.sources for dataset in datasets])
    return datasets


def open_target(config: FinetuneConfig) -> FinetuneTarget:
    device = select_device(config.device)
    if TrainingRun(config.model).checkpoint_path.exists():
        return RunTarget(config, device)
    from peerage.training.graft_target import GraftTarget  # transformers is an optional dependency.

    return GraftTarget(config, device)


def _get_context_length(config: FinetuneConfig, max_len: int, new_ids: TokenIds) -> int:
    return min(config.context, max_len, len(new_ids) - 1)


class FinetuningJob(TrainingJob):
    """Trains only the tables, and in each step only the rows that are most specific to the batch."""

    config: FinetuneConfig

    def __init__(
        self, config: FinetuneConfig, target: FinetuneTarget, new_ids: TokenIds, background_ids: TokenIds
    ) -> None:
        model = self.model = target.model
        self.config, self.saved_module = config, target.saved_module
        self._new_ids, self._background_ids = new_ids, background_ids
        self._context = _get_context_length(config, model.max_len, new_ids)
        self.step_tokens = config.batch_size * self._context
        # A short text is repeated, or it would be learned at only one position of the context.
        copy_count = _MIN_WINDOW_COUNT * self._context // len(new_ids)
        self._training_ids = np.tile(new_ids, copy_count) if copy_count > 1 else new_ids
        batches = (tokens[:, :-1] for tokens in iterate_windows(model, background_ids))
        progress = ProgressLog(logger, "Calibrating", "tokens", len(background_ids))
        with create_autocast_context(model.device, config.precision):
            target.calibrate(progress.track(batches, Tensor.numel))
        self._row_selector = TfidfRowSelector(model)
        background_loss = evaluate(model, background_ids, self._row_selector.count_background).loss
        self.initial_losses = self._collect_losses(background_loss)
        self._final_background_loss: float | None = None
        for param in split_parameters(model)[1]:
            param.requires_grad = False
        scales = target.compute_lr_scales()
        groups = [
            {"params": [table.weight], "table_lr": config.lr * scale} for table, scale in scales.items()
        ]
        self.optimizer = RowAdamW(groups, lr=1.0, seed=config.seed)

    def run_step(self, step: int) -> Tensor:
        config, device = self.config, self.model.device
        batch = get_training_batch(
            self._training_ids, step, batch_size=config.batch_size, context=self._context, seed=config.seed
        ).to(device)
        with self._row_selector.restrict_gradients(config.rows, len(batch)):
            with create_autocast_context(device, config.precision):
                loss = compute_next_token_loss(self.model(batch[:, :-1]), batch) / batch[:, 1:].numel()
            loss.backward()
        grads = [param.grad for param in self.model.parameters() if param.grad is not None]
        grad_norm = nn.utils.get_total_norm(grads)
        for group in self.optimizer.param_groups:
            group["lr"] = compute_lr_factor(config, step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack([loss.detach(), grad_norm.float()])

    def validate(self, is_last_step: bool) -> Metrics:
        result = evaluate(self.model, self._background_ids)
        self._final_background_loss = result.loss if is_last_step else None
        return {"val_loss": result.loss, "val_tokens": result.token_count}

    def compute_probe_loss(self) -> float:
        return evaluate(self.model, self._new_ids[: self._context + 1]).loss

    def describe(self) -> str:
        return (
            f"{len(self._new_ids):,} new tokens, {len(self._background_ids):,} background tokens, "
            f"on {self.model.device}"
        )

    def compute_final_losses(self) -> dict[str, float]:
        return self._collect_losses(
            self._final_background_loss or self.validate(is_last_step=True)["val_loss"]
        )

    def _collect_losses(self, background_loss: float) -> dict[str, float]:
        new_loss = evaluate(self.model, sample_evenly(self._new_ids, 16, 512)).loss
        return {"new": new_loss, "background": background_loss}
