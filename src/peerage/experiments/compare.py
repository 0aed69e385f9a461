"""Training several FFN types on the same compute budget.

All variants have the same backbone, initial weights and batches, and sweep the same learning rates. The
first half of the validation split selects the learning rate, and the second half gives the reported metrics.
"""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

from peerage.data.corpus import TrainingData, check_text_field_is_used
from peerage.data.token_cache import Corpus
from peerage.evaluation.loss import evaluate
from peerage.experiments.config import KIND_OPTIONS, CompareConfig, Kind
from peerage.experiments.speedup import span_target_losses
from peerage.experiments.step_timing import measure_step_seconds
from peerage.experiments.sweep import select_lr_factor
from peerage.runs.config import TrainConfig
from peerage.runs.directories import ComparisonDirectory
from peerage.runs.metrics import read_metrics
from peerage.runs.training_run import TrainingRun
from peerage.serialization.versions import migrate_training_options
from peerage.training.budget import check_model_fits, count_step_flops
from peerage.training.pretraining import run_pretraining
from peerage.utils.devices import select_device
from peerage.utils.files import write_text_atomically
from peerage.utils.options import convert_lists_to_tuples, format_flag

type RunResult = dict[str, Any]

logger = logging.getLogger(__name__)

_TIME_TOLERANCE = 0.05
_MUTABLE_OPTIONS = "seeds", "max_dense_budget", "device", "compile"


class ComparisonResults(NamedTuple):
    """Each list of results has one per seed. `dense_results` is in order of steps."""

    variants: dict[str, list[RunResult]]
    dense_results: list[list[RunResult]]
    step_seconds: dict[str, float]


def compute_mean_loss(results: list[RunResult]) -> float:
    return fmean(math.log(result["perplexity"]) for result in results)


def run_comparison(
    base_config: TrainConfig, compare_config: CompareConfig, directory: ComparisonDirectory, *, resume: bool
) -> ComparisonResults:
    """Train each variant on the compute budget of the dense model trained for `base_config.steps` steps."""
    _check_sweep(base_config, compare_config)
    variants = _build_variant_configs(base_config, compare_config)
    for name, config in variants.items():
        try:
            check_model_fits(config, config.vocab_size, select_device(base_config.device))
        except (ValueError, MemoryError) as error:
            raise type(error)(f"for {name}, {error}") from error
    plan_path = directory.plan_path
    if not (resume and plan_path.exists()):
        directory.check_empty(resumable=True)
    data = TrainingData(base_config)
    logger.info("%s", data.describe())
    check_text_field_is_used(base_config.text_field, [dataset.sources for dataset in data.datasets])
    corpus = data.prepare_corpus(base_config.context)

    with directory.lock():
        options = dataclasses.asdict(base_config) | dataclasses.asdict(compare_config)
        options["data"] = data.fingerprint
        if not plan_path.exists():
            step_costs = _compute_step_costs(variants, corpus, compare_config.budget)
            budget = base_config.steps * step_costs["dense"]
            step_counts = {name: max(round(budget / cost), 1) for name, cost in step_costs.items()}
            write_text_atomically(plan_path, json.dumps({"asked": options, "steps": step_counts}, indent=2))
        plan = json.loads(plan_path.read_text(encoding="utf-8"))
        _check_same_options(options, directory)

        @functools.cache
        def run_trial(name: str, lr_factor: float, seed: int, steps: int | None) -> RunResult:
            changes = {"steps": steps or plan["steps"][name], "seed": seed}
            changes |= _scale_learning_rates(base_config, lr_factor)
            steps_suffix = f"-steps{steps}" if steps else ""
            run = TrainingRun(directory.path / f"{name}-lr{changes['lr']:g}-seed{seed}{steps_suffix}")
            result = _train_and_evaluate(variants[name].replace(**changes), run, corpus)
            logger.info("%s: tuning loss %.4f", run.path.name, result["tuning_loss"])
            return result | {"checkpoint_path": run.checkpoint_path}

        results, dense_results = _run_trials(run_trial, variants, compare_config)
        checkpoint_paths = {name: runs[0]["checkpoint_path"] for name, runs in results.items()}
        return ComparisonResults(
            results, dense_results, measure_step_seconds(variants, corpus, checkpoint_paths)
        )


def read_saved_options(directory: ComparisonDirectory) -> dict[str, Any]:
    """Return the options of a started comparison. `data` is the fingerprint of its text."""
    saved_options = json.loads(directory.plan_path.read_text(encoding="utf-8"))["asked"]
    # A plan from an earlier format lacks the newer options.
    defaults = dataclasses.asdict(TrainConfig()) | dataclasses.asdict(CompareConfig())
    return convert_lists_to_tuples(defaults | migrate_training_options(saved_options))


def _check_same_options(options: dict[str, Any], directory: ComparisonDirectory) -> None:
    saved_options = read_saved_options(directory)
    for name, value in options.items():
        if saved_options[name] != value and name not in _MUTABLE_OPTIONS:
            raise ValueError(
                f"{directory.path}: cannot resume with a different {format_flag(name)}; "
                f"the comparison has {saved_options[name]}"
            )


def _run_trials(
    run_trial: Callable[[str, float, int, int | None], RunResult],
    variants: dict[str, TrainConfig],
    compare_config: CompareConfig,
) -> tuple[dict[str, list[RunResult]], list[list[RunResult]]]:
    """`run_trial(name, lr_factor, seed, steps)` trains a variant, by default for its planned steps."""
    dense_config = variants["dense"]
    seeds = range(dense_config.seed, dense_config.seed + compare_config.seeds)

    def sweep(name: str, lr_factors: Sequence[float], steps: int | None) -> float:
        return select_lr_factor(
            name, lambda factor: run_trial(name, factor, seeds[0], steps)["tuning_loss"], lr_factors
        )

    results: dict[str, list[RunResult]] = {}
    best_factors: dict[str, float] = {}
    for name, config in variants.items():
        lr_factors = (1.0,) if name in compare_config.fixed_lr_kinds else compare_config.lr_factors
        if name not in get_args(Kind):  # The variants of --expert-counts reuse the main variant's.
            lr_factors = (best_factors[config.ffn],)
        factor = best_factors[name] = sweep(name, lr_factors, None)
        steps = None
        if compare_config.budget == "time" and name != "dense":
            steps = _rescale_step_count(run_trial(name, factor, seeds[0], None), results["dense"][0])
        results[name] = [run_trial(name, factor, seed, steps) for seed in seeds]

    dense_results = {dense_config.steps: results["dense"]}

    def compute_dense_loss(steps: int) -> float:
        if steps not in dense_results:
            factor = sweep("dense", compare_config.lr_factors, steps)
            dense_results[steps] = [run_trial("dense", factor, seed, steps) for seed in seeds]
        return compute_mean_loss(dense_results[steps])

    target_losses = map(compute_mean_loss, results.values())
    span_target_losses(compute_dense_loss, dense_config.steps, target_losses, compare_config.max_dense_budget)
    return results, [dense_results[steps] for steps in sorted(dense_results)]


def _scale_learning_rates(config: TrainConfig, lr_factor: float) -> dict[str, Any]:
    return {
        "lr": config.lr * lr_factor,
        "table_lr": None if config.table_lr is None else config.table_lr * lr_factor,
    }


def _check_sweep(base_config: TrainConfig, compare_config: CompareConfig) -> None:
    """Validate the highest seed and learning rate before the first run, instead of hours later."""
    seed_count, lr_factor = compare_config.seeds, max(compare_config.lr_factors)
    try:
        base_config.replace(
            seed=base_config.seed + seed_count - 1, **_scale_learning_rates(base_config, lr_factor)
        )
    except ValueError as error:
        raise ValueError(f"with --seeds {seed_count} and --lr-factors {lr_factor}, {error}") from error


def _rescale_step_count(result: RunResult, dense_result: RunResult) -> int | None:
    """Return the step count that matches the dense model's time, or None if `result` is within tolerance.

    The initial timing can be too low, because steps get slower as the load spreads over more experts.
    """
    ratio = dense_result["seconds"] / result["seconds"]
    return max(round(result["steps"] * ratio), 1) if abs(ratio - 1) > _TIME_TOLERANCE else None


def _build_variant_configs(base_config: TrainConfig, compare_config: CompareConfig) -> dict[str, TrainConfig]:
    kinds = dict.fromkeys(["dense", *compare_config.kinds, *["peer"] * bool(compare_config.expert_counts)])
    variants = {kind: base_config.replace(**KIND_OPTIONS.get(kind, {"ffn": kind})) for kind in kinds}
    # As in the PEER paper, PKM selects twice the rows, because it has one table instead of two.
    if "pkm" in variants:
        variants["pkm"] = variants["pkm"].replace(experts_per_head=2 * base_config.experts_per_head)
    expert_counts = (count for count in compare_config.expert_counts if count != base_config.num_experts)
    return variants | {
        f"peer-{count}": base_config.replace(ffn="peer", num_experts=count) for count in expert_counts
    }


def _compute_step_costs(
    variants: dict[str, TrainConfig], corpus: Corpus, budget: Literal["flops", "time", "steps"]
) -> dict[str, float]:
    """Return the cost of one training step of each variant, in the unit of `budget`."""
    if budget == "time":
        return measure_step_seconds(variants, corpus, {})
    vocab_size = corpus.tokenizer.vocab_size
    return {
        name: count_step_flops(config, vocab_size) if budget == "flops" else 1
        for name, config in variants.items()
    }


def _train_and_evaluate(config: TrainConfig, run: TrainingRun, corpus: Corpus) -> RunResult:
    """Return the result in `outcome.json`. If that file is missing, first start or resume `run`."""
    path = run.path / "outcome.json"
    if not path.exists():
        result: RunResult = {
            "ffn": config.ffn,
            "num_experts": config.num_experts,
            "lr": config.lr,
            "steps": config.steps,
        }
        result["flops"] = config.steps * count_step_flops(config, corpus.tokenizer.vocab_size)
        try:
            model, ids = run_pretraining(config, run, resume=True), corpus.validation.ids
            test_result = evaluate(model, ids[len(ids) // 2 :])
            result |= {
                "tuning_loss": evaluate(model, ids[: len(ids) // 2 + 1]).loss,
                "tokens": test_result.token_count,
            }
            result |= {"perplexity": test_result.perplexity, **test_result.summarize_routing()}
        except FloatingPointError:  # A diverged run gets an infinite loss, and the comparison continues.
            result |= {"tuning_loss": float("inf"), "perplexity": float("inf")}
        metrics = read_metrics(run.metrics_path)
        result["seconds"] = metrics[-1]["seconds"] if metrics else 0
        result["curve"] = [(record["step"], record["val_loss"]) for record in metrics if "val_loss" in record]
        write_text_atomically(path, json.dumps(result))
    return json.loads(path.read_text(encoding="utf-8"))
