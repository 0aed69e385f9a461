"""The speedup to a target loss: the dense model's time to reach a model's loss, over that model's time."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

_MAX_STEP_RATIO = 2.5  # Interpolation between more distant runs would be inaccurate.


class TimedLoss(NamedTuple):
    """The training time and the final validation loss of a complete run."""

    seconds: float
    loss: float


class Speedup(NamedTuple):
    """`bound` is nonempty if the loss is outside the range of the dense runs, which is not extrapolated."""

    ratio: float
    bound: Literal["", "<", ">"] = ""

    def __str__(self) -> str:
        return f"{self.bound} {self.ratio:.2f}×".lstrip()


def span_target_losses(
    compute_dense_loss: Callable[[int], float], steps: int, target_losses: Iterable[float], max_budget: float
) -> None:
    """Raise and lower `steps` in equal ratios, up to `max_budget`, until the losses span `target_losses`.

    Each call is a complete run, because a run's loss is high until its learning rate decays.
    """
    losses = [compute_dense_loss(steps)]
    target_losses = [losses[0], *filter(math.isfinite, target_losses)]
    factor_count = math.ceil(math.log(max_budget, _MAX_STEP_RATIO))
    factors = [max_budget ** (index / factor_count) for index in range(1, factor_count + 1)]
    for factor in factors:
        if min(losses) > min(target_losses):
            losses.append(compute_dense_loss(round(steps * factor)))
    for factor in factors:
        if factor <= steps and losses[0] < max(target_losses):
            losses.insert(0, compute_dense_loss(round(steps / factor)))


def compute_speedup(model: TimedLoss, dense_runs: list[TimedLoss]) -> Speedup:
    """Interpolate the logarithm of the time linearly in the loss. `dense_runs` is in order of steps."""
    own_seconds = max(model.seconds, 1e-3)  # The resolution of the metrics.
    if (first := dense_runs[0]).loss <= model.loss:
        return Speedup(first.seconds / own_seconds, "" if first.loss == model.loss else "<")
    for shorter, longer in itertools.pairwise(dense_runs):
        if longer.loss <= model.loss:
            fraction = 1 - (model.loss - longer.loss) / (shorter.loss - longer.loss)
            return Speedup(shorter.seconds ** (1 - fraction) * longer.seconds**fraction / own_seconds)
    return Speedup(dense_runs[-1].seconds / own_seconds, ">")
