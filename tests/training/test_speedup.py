"""The speedup to a target loss."""

import math

import pytest

from peerage.experiments.speedup import TimedLoss, compute_speedup, span_target_losses
from peerage.experiments.sweep import select_lr_factor

DENSE_RUNS = [TimedLoss(10, 4.0), TimedLoss(40, 3.0), TimedLoss(80, 2.8)]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (4.5, "< 1.00×"),
        (math.inf, "< 1.00×"),
        (4.0, "1.00×"),
        (3.5, "2.00×"),
        (2.8, "8.00×"),
        (2.0, "> 8.00×"),
    ],
)
def test_speedup_is_interpolated_and_never_extrapolated(loss, expected):
    assert str(compute_speedup(TimedLoss(10, loss), DENSE_RUNS)) == expected


@pytest.mark.parametrize(
    ("target_losses", "expected_steps"),
    [([-8], [8]), ([-20, math.inf], [8, 16, 32]), ([-5], [4, 8]), ([-999, 0], [2, 4, 8, 16, 32])],
)
def test_dense_runs_stop_at_the_target_losses_or_the_maximum_budget(target_losses, expected_steps):
    step_counts = []
    span_target_losses(lambda steps: step_counts.append(steps) or -steps, 8, target_losses, max_budget=4)
    assert sorted(step_counts) == expected_steps


@pytest.mark.parametrize(
    ("best_factor", "grid", "expected"),
    [
        (1, (0.5, 1, 2), 1),
        (4, (0.5, 1, 2), 4),
        (0.125, (2, 1, 0.5), 0.125),
        (64, (0.5, 1, 2), 16),
        (4, (1, 2), 2),
    ],
)
def test_sweep_extends_the_grid_until_the_best_factor_is_inside(best_factor, grid, expected, caplog):
    assert select_lr_factor("dense", lambda factor: abs(math.log(factor / best_factor)), grid) == expected
    assert ("an end of --lr-factors" in caplog.text) == (expected != best_factor)
