"""The two backbone architectures, as the choices in which they differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from peerage.models.head import OutputHead
from peerage.models.initialization import Projection

type BackboneName = Literal["haiku", "modern"]

# The standard deviation of a standard normal distribution truncated at ±2.
_TRUNCATED_NORMAL_STD = 0.87962566103423978
_RMS_EPS = 1e-6


@dataclass(frozen=True)
class Backbone:
    """`input_gain` and `output_gain` scale the initial projections from and to the residual stream."""

    build_norm: Callable[..., nn.LayerNorm | nn.RMSNorm]
    activation: Callable[[Tensor], Tensor]
    input_gain: float
    output_gain: float
    head_gain: float
    bias: bool
    normalize_embeddings: bool
    normalize_queries_and_keys: bool

    def build_input_projection(
        self, in_features: int, out_features: int, **factory_kwargs: Any
    ) -> Projection:
        return Projection(in_features, out_features, self.input_gain, bias=self.bias, **factory_kwargs)

    def build_output_projection(
        self, in_features: int, out_features: int, **factory_kwargs: Any
    ) -> Projection:
        return Projection(in_features, out_features, self.output_gain, bias=self.bias, **factory_kwargs)

    def build_head(self, dim: int, vocab_size: int, **factory_kwargs: Any) -> OutputHead:
        return OutputHead(dim, vocab_size, self.head_gain, bias=self.bias, **factory_kwargs)


def create_backbone(name: BackboneName, num_layers: int) -> Backbone:
    if name == "haiku":
        gain = (2 / num_layers) ** 0.5 / _TRUNCATED_NORMAL_STD
        return Backbone(
            nn.LayerNorm,
            apply_gelu,
            input_gain=gain,
            output_gain=gain,
            head_gain=1,
            bias=True,
            normalize_embeddings=False,
            normalize_queries_and_keys=False,
        )
    if name == "modern":
        return Backbone(
            _build_rms_norm,
            apply_squared_relu,
            input_gain=0.5 / _TRUNCATED_NORMAL_STD,
            output_gain=0,
            head_gain=0.5,
            bias=False,
            normalize_embeddings=True,
            normalize_queries_and_keys=True,
        )
    raise ValueError(f"backbone={name!r} must be 'haiku' or 'modern'")


def apply_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def apply_squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


def normalize_rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=_RMS_EPS)


def _build_rms_norm(dim: int, **factory_kwargs: Any) -> nn.RMSNorm:
    return nn.RMSNorm(dim, _RMS_EPS, **factory_kwargs)
