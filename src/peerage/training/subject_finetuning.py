"""Finetuning that gives each subject of the facts its own experts. Importing this requires transformers."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerage.data.corpus import check_text_field_is_used, open_dataset
from peerage.facts.frozen_model import FrozenModel
from peerage.facts.held_out import RecallTest, select_questions
from peerage.facts.learner import FactLearner
from peerage.facts.parsing import parse_facts
from peerage.facts.recall import measure_recall, read_questions
from peerage.facts.records import find_fact_sources, read_facts
from peerage.hf.attachment import is_grafted
from peerage.hf.graft_files import check_base_model, map_grafts, write_graft_files
from peerage.hf.grafting import write_graft_card
from peerage.hf.text_model import PretrainedTextModel, get_base_model_name
from peerage.layers.subject_experts import SubjectExperts
from peerage.runs.config import FinetuneConfig
from peerage.runs.directories import GraftDirectory
from peerage.runs.metrics import Metrics, MetricsLog
from peerage.runs.trackers import open_trackers
from peerage.runs.training_run import FinetuningRecord, FinetuningResult, FinetuningRun, TrainingRun
from peerage.tables import QuantizedTable
from peerage.tables.quantized import QUANTIZED_TRAINING_ERROR
from peerage.training.background import TokenIds, get_background_tokens
from peerage.training.targets import compute_weight_checksums
from peerage.utils.devices import select_device

logger = logging.getLogger(__name__)

_MAX_LISTED_SUBJECTS = 20
_MIN_BACKGROUND_TOKENS = 64


@torch.no_grad()
def run_subject_finetuning(config: FinetuneConfig, run: FinetuningRun, resume: bool) -> FinetuningResult:
    """The result is written at the end, so resuming a run computes it again."""
    start_time = time.perf_counter()
    sources = find_fact_sources(config.data, config)
    background = open_dataset(config.background, config) if config.background else None
    check_text_field_is_used(config.text_field, [sources, *([background.sources] if background else [])])
    model, earlier = _load_model(config)
    facts = read_facts(config.data, config, has_chat_template=model.chat_template is not None)
    logger.info("%s", facts.description + (f"\n{background.describe()}" if background else ""))
    questions = read_questions(config.questions, config, model) if config.questions else []
    fingerprints = facts.compute_fingerprint(), *([background.fingerprint] if background else [])
    checksums = compute_weight_checksums(model.model) | (compute_weight_checksums(earlier) if earlier else {})
    record = FinetuningRecord(config, fingerprints, {}, checksums)
    if resume:
        run.check_same_inputs(record)

    frozen_model = FrozenModel(model)
    template_text = model.chat_template.render_empty_prompt() if model.chat_template else ""
    statements = parse_facts(facts, frozen_model.compute_surprisals, template_text)
    subjects = {statement.subject for statement in statements}
    logger.info("%s statement(s) about %s", f"{len(statements):,}", _describe_subjects(subjects))
    test = RecallTest(questions, [], "--questions") if questions else select_questions(statements)
    background_ids = _split_windows(get_background_tokens(model, config, background), model)
    learner = FactLearner(model, frozen_model, earlier, statements, background_ids)
    if known_subjects := learner.training_set.known_subjects:
        description = _describe_subjects(known_subjects)
        logger.info("The model already knows %s. Their facts answer only close wordings.", description)

    def measure() -> dict[str, float]:
        return {"recall": measure_recall(model, test.questions)} if test.questions else {}

    before, recall = learner.compute_losses() | measure(), {}
    with run.lock():
        if not resume:
            run.check_empty()
        if test.held_out:
            learner.fit(config.steps, test.held_out)
            recall = measure()
        learner.fit(config.steps)
        after = learner.compute_losses() | (recall or measure())
        run.write_record(record._replace(initial_losses=before))
        write_graft_files(model.model, GraftDirectory(run.path))
        write_graft_card(model.model, GraftDirectory(run.path))
        seconds = time.perf_counter() - start_time
        _log_metrics(
            config, run, [_format_metrics(0, before, 0), _format_metrics(config.steps, after, seconds)]
        )
    size = GraftDirectory(run.path).weights_path.stat().st_size
    logger.info("Saved %s experts, %.1f MB, in %s", f"{learner.layer.num_experts:,}", size / 1e6, run.path)
    prompts = (statement.question.prompt for statement in statements if statement.question)
    example = min(prompts, key=lambda prompt: (": " in prompt, len(prompt)), default=None)
    return FinetuningResult(before, after, f"{len(test.questions):,} {test.description}", example)


def _load_model(config: FinetuneConfig) -> tuple[PretrainedTextModel, SubjectExperts | None]:
    """Return the base model without a graft, and the experts of an earlier result."""
    device, directory = select_device(config.device), GraftDirectory(config.model)
    if TrainingRun(config.model).checkpoint_path.exists():
        raise ValueError(f"{config.model}: is a training run, which requires --method sparse")
    directory.check_no_adapter()
    name = get_base_model_name(directory) if directory.exists() else config.model
    logger.info("Loading %s", name)
    model = PretrainedTextModel(name, config, device)
    if is_grafted(model.model):
        raise ValueError(
            f"{name}: was exported with a graft; finetune the graft's own directory, or pass --method sparse"
        )
    if not directory.exists():
        return model, None
    graft: Any = map_grafts(model.model, check_base_model(model.model, directory), directory)[0]
    if not isinstance(graft.experts, SubjectExperts):
        raise ValueError(f"{config.model}: its graft has no subjects, so it requires --method sparse")
    if isinstance(graft.experts.up, QuantizedTable):
        raise ValueError(f"{config.model}: {QUANTIZED_TRAINING_ERROR}")
    return model, graft.experts


def _describe_subjects(subjects: set[str]) -> str:
    ellipsis = ", …" if len(subjects) > _MAX_LISTED_SUBJECTS else ""
    return f"{len(subjects):,} subject(s): {', '.join(sorted(subjects)[:_MAX_LISTED_SUBJECTS])}{ellipsis}"


def _split_windows(ids: TokenIds, model: PretrainedTextModel) -> Tensor:
    if len(ids) < _MIN_BACKGROUND_TOKENS:
        raise ValueError(f"--background has {len(ids)} tokens, but needs at least {_MIN_BACKGROUND_TOKENS}")
    length = min(max(model.config.context, 2), len(ids) - 1)
    return torch.from_numpy(ids[:].astype(np.int64)).to(model.device).unfold(0, length + 1, length)


def _format_metrics(step: int, values: dict[str, float], seconds: float) -> Metrics:
    names = {"new": "loss", "background": "val_loss", "recall": "recall"}
    return {
        "step": step,
        **{names[name]: value for name, value in values.items()},
        "seconds": round(seconds, 3),
    }


def _log_metrics(config: FinetuneConfig, run: FinetuningRun, records: Sequence[Metrics]) -> None:
    with ExitStack() as stack:
        log = stack.enter_context(closing(MetricsLog(run.metrics_path, -1)))
        callbacks = [log.write, *open_trackers(stack, run.path, config, -1)]
        for metrics in records:
            for callback in callbacks:
                callback(metrics)
