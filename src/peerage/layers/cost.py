"""The compute cost of one token in a model."""

from typing import NamedTuple

from torch import nn

from peerage.layers.base import RoutedLayer
from peerage.layers.linear import QueryProjection
from peerage.layers.router import Router
from peerage.tables import get_named_tables


class Cost(NamedTuple):
    """Multiply-adds per token in the forward pass, excluding attention over other tokens."""

    projections: int
    key_scores: int
    selected_key_scores: int  # The part of `key_scores` that receives a gradient.
    rows: int

    def count_training_multiply_adds(self, products: int) -> int:
        """Return the multiply-adds of the forward and backward pass.

        `products` is the forward cost of everything except key scoring, whose backward pass involves only
        the selected keys.
        """
        return 3 * products + self.key_scores + 2 * self.selected_key_scores


def compute_token_cost(model: nn.Module) -> Cost:
    projections = key_scores = selected_key_scores = rows = 0
    for module in model.modules():
        if isinstance(module, nn.Linear | QueryProjection):
            projections += module.weight.numel()
        elif isinstance(module, Router):
            key_scores += module.heads * sum(module.sizes) * module.dim_key
            selected_key_scores += module.heads * module.k * len(module.sizes) * module.dim_key
        elif isinstance(module, RoutedLayer):
            total_width = sum(table.width for table in get_named_tables(module).values())
            rows += module.heads * module.router.k * total_width
    return Cost(projections, key_scores, selected_key_scores, rows)
