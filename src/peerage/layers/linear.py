"""The layers' dense projections."""

import torch
from torch import Tensor, nn

from peerage import ops
from peerage.layers.inputs import check_device


class Linear(nn.Linear):
    """An `nn.Linear` that uses `ops.linear`, the faster matrix multiplication."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class QueryProjection(nn.Module):
    """A bias-free projection whose initial weight is `init_scale` times that of an `nn.Linear`.

    It does not subclass `nn.Linear`, because an initializer passed to `model.apply` would then overwrite
    the scale, which sets both the router's initial scores and its effective learning rate.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        init_scale: float,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.init_scale = in_features, out_features, init_scale
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)
        self.weight.mul_(self.init_scale)

    def forward(self, x: Tensor) -> Tensor:
        check_device(x, weight := self.weight)
        return ops.linear(x, weight)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"
