"""Timing the training steps of several models in alternation, so that noise affects them equally."""

import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

from peerage.data.token_cache import Corpus
from peerage.runs.checkpoint import restore_checkpoint
from peerage.runs.config import TrainConfig
from peerage.training.pretraining import PretrainingJob
from peerage.utils.timing import measure_median_ms

_TIMED_STEPS = 40


def measure_step_seconds(
    configs: dict[str, TrainConfig], corpus: Corpus, checkpoint_paths: dict[str, Path]
) -> dict[str, float]:
    """Return the time of each variant's step, from its checkpoint if it has one.

    Each variant alternates with the dense one, so only two models are in memory at a time.
    """

    def create_step_function(name: str) -> Callable[[], object]:
        job, steps = PretrainingJob(configs[name], corpus), itertools.cycle(range(configs[name].steps))
        # A trained router spreads the load over more rows, which makes a step slower.
        if (path := checkpoint_paths.get(name)) and path.exists():
            restore_checkpoint(path, job.saved_module, job.optimizer)
        return lambda: job.run_step(next(steps) + 1).tolist()

    run_dense_step, dense_times_ms, ratios = create_step_function("dense"), [], {}
    for name in configs:
        functions = [run_dense_step] if name == "dense" else [run_dense_step, create_step_function(name)]
        times_ms = measure_median_ms(functions, round_count=min(_TIMED_STEPS, configs[name].steps))
        dense_times_ms.append(times_ms[0])
        ratios[name] = times_ms[-1] / times_ms[0]
        del functions
    return {name: ratio * statistics.median(dense_times_ms) / 1000 for name, ratio in ratios.items()}
