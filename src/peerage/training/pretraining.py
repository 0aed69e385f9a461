"""Single-process and distributed pretraining."""

import dataclasses
import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from peerage.data.batches import get_training_batch
from peerage.data.corpus import TrainingData, check_text_field_is_used
from peerage.data.token_cache import Corpus
from peerage.data.tokenizer import Tokenizer
from peerage.distributed.process_groups import create_mesh
from peerage.evaluation.loss import evaluate, sample_evenly
from peerage.runs.checkpoint import restore_checkpoint
from peerage.runs.config import PATH_OPTIONS, TrainConfig, compute_lr_factor
from peerage.runs.metrics import Metrics, MetricsCallback
from peerage.runs.model import TextModel, build_optimizer, build_seeded_model
from peerage.runs.training_run import TrainingRun
from peerage.training.budget import check_model_fits, count_step_flops
from peerage.training.loop import TrainingJob, resolve_resume, run_job
from peerage.training.step import TrainingStep
from peerage.utils.collectives import get_world, get_world_size
from peerage.utils.devices import get_peak_tflops, select_device

logger = logging.getLogger(__name__)


def run_pretraining(
    config: TrainConfig, run: TrainingRun, *, resume: bool = False, on_metrics: MetricsCallback | None = None
) -> TextModel:
    """Train a model in `run`. Invalid input is rejected before anything is written there."""
    if config.offload_tables and get_world_size() > 1:
        raise ValueError(
            f"--offload-tables requires one process, not {get_world_size()}: torchrun shards the tables"
        )
    resume = resolve_resume(run, config, resume)
    device = select_device(config.device)
    check_model_fits(config, config.vocab_size, device)

    # Once the run has a checkpoint, it no longer depends on --init-from.
    source_run = None
    if config.init_from is not None and not (resume and run.checkpoint_path.exists()):
        source_run = TrainingRun(config.init_from)
        source_run.check_can_initialize(config)

    data = run.open_data(config) if resume else TrainingData(config)
    logger.info("%s", data.describe())
    if not resume:
        check_text_field_is_used(config.text_field, [dataset.sources for dataset in data.datasets])
    tokenizer_path = (source_run or run).tokenizer_path
    tokenizer = Tokenizer.from_file(tokenizer_path) if tokenizer_path.exists() else None
    corpus = data.prepare_corpus(config.context, tokenizer)
    check_model_fits(config, corpus.tokenizer.vocab_size, device)
    options = {name: value for name, value in dataclasses.asdict(config).items() if name not in PATH_OPTIONS}
    if not get_world().all_agree(options, data.fingerprint, corpus.tokenizer.compute_fingerprint()):
        raise ValueError("all ranks must use the same options, --data content and --tokenizer")
    if (micro_batch_size := config.batch_size // config.accumulation) < get_world_size():
        logger.warning(
            "A micro-batch has %d sequence(s), so some ranks get none: lower --accumulation", micro_batch_size
        )

    job = PretrainingJob(config, corpus)
    if source_run is not None:
        restore_checkpoint(source_run.checkpoint_path, job.model, None)
    run_job(
        job,
        run,
        run.checkpoint_path,
        resume=resume,
        write_config=lambda: run.write_config(config, data.fingerprint, corpus.tokenizer),
        on_metrics=on_metrics,
    )
    return job.model.eval()


class PretrainingJob(TrainingJob):
    """A new model and its optimizer. The seed and the global batch determine each step at any world size."""

    config: TrainConfig

    def __init__(self, config: TrainConfig, corpus: Corpus) -> None:
        self.config, self._corpus = config, corpus
        self._device = select_device(config.device)
        mesh = create_mesh(self._device, config.shards, config.timeout)
        self.saved_module = self.model = build_seeded_model(config, corpus.tokenizer, self._device, mesh)
        self.optimizer = build_optimizer(self.model, config)
        self.step_tokens = config.batch_size * config.context
        if peak_tflops := config.peak_tflops or get_peak_tflops(self._device):
            step_flops = count_step_flops(config, corpus.tokenizer.vocab_size)
            self.ideal_step_seconds = step_flops / (1e12 * peak_tflops * get_world_size())
        wrapped_model: Any = self.model if mesh is None else DistributedDataParallel(self.model)
        if config.compile:  # Compiling inside DDP would rename the tables that DDP must ignore.
            wrapped_model = torch.compile(wrapped_model)
        self._step = TrainingStep(config, self.model, wrapped_model, self.optimizer, self._device)

    def run_step(self, step: int) -> Tensor:
        config, ids = self.config, self._corpus.train.ids
        batch = get_training_batch(
            ids, step, batch_size=config.batch_size, context=config.context, seed=config.seed
        )
        return self._step(batch, compute_lr_factor(config, step))

    def validate(self, is_last_step: bool) -> Metrics:
        ids = self._corpus.validation.ids
        result = evaluate(self.model, ids if is_last_step else sample_evenly(ids))
        return {"val_loss": result.loss, "val_tokens": result.token_count, **result.summarize_routing()}

    def compute_probe_loss(self) -> float:
        return evaluate(self.model, self._corpus.validation.ids[: self.config.context + 1]).loss

    def describe(self) -> str:
        parameter_count = sum(param.numel() for param in self.model.parameters())
        processes = f" in {get_world_size()} processes" if get_world_size() > 1 else ""
        mode = ""
        if self._device.type == "cuda":
            obstacle = self._step.capture_obstacle
            mode = " with a CUDA graph" if obstacle is None else f" without a CUDA graph ({obstacle})"
        return (
            f"{len(self._corpus.train.ids):,} tokens, {parameter_count:,} parameters, "
            f"on {self._device}{processes}{mode}"
        )
