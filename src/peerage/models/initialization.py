"""Projections and embeddings with truncated normal initial weights."""

from typing import Any

from torch import Tensor, nn

from peerage.layers.linear import Linear

EMBEDDING_STD = 0.02


def init_truncated_normal_(weight: Tensor, std: float) -> None:
    if std:
        nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
    else:
        nn.init.zeros_(weight)


class Projection(Linear):
    """A linear layer with a truncated normal initial weight and a zero initial bias.

    The weight is sampled with `std = gain / √in_features` and truncated at `±2 * std`.
    """

    def __init__(self, in_features: int, out_features: int, gain: float, **factory_kwargs: Any) -> None:
        self.std = gain / in_features**0.5
        super().__init__(in_features, out_features, **factory_kwargs)

    def reset_parameters(self) -> None:
        init_truncated_normal_(self.weight, self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        init_truncated_normal_(self.weight, EMBEDDING_STD)
