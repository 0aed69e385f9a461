"""Selecting a learning rate."""

import logging
import math
from collections.abc import Callable, Sequence

logger = logging.getLogger(__name__)

_MAX_EXTENSIONS = 3


def select_lr_factor(name: str, compute_loss: Callable[[float], float], lr_factors: Sequence[float]) -> float:
    """Return the factor with the lowest loss. A grid of three or more grows until that is not at an end."""
    losses = {factor: compute_loss(factor) for factor in lr_factors}
    for extension_count in range(_MAX_EXTENSIONS + 1):
        best_factor, grid = min(losses, key=losses.__getitem__), sorted(losses)
        if losses[best_factor] == math.inf:
            raise FloatingPointError(
                f"the loss of {name} was not finite at any learning rate; try a lower --lr in a new --out"
            )
        if len(grid) == 1 or grid[0] < best_factor < grid[-1]:
            return best_factor
        if len(grid) == 2 or extension_count == _MAX_EXTENSIONS:
            break
        new_factor = best_factor**2 / (grid[1] if best_factor == grid[0] else grid[-2])
        losses[new_factor] = compute_loss(new_factor)
    logger.warning("%s is best at %g, an end of --lr-factors: extend that range", name, best_factor)
    return best_factor
