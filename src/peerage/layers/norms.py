"""Normalization layers. Both compute in fp32 or higher precision."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from peerage.layers.modules import is_recomputing
from peerage.ops import cast, get_accumulation_dtype
from peerage.utils.collectives import all_reduce_with_grad


class RMSNorm(nn.Module):
    """Computes `x / rms(x) · weight`.

    An all-zero token gets output 0 and gradient 0, whereas other implementations overflow.
    """

    def __init__(self, dim: int, *, device: Any = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        upcast = cast(x, get_accumulation_dtype(x.dtype))
        norm = torch.linalg.vector_norm(upcast, dim=-1, keepdim=True)
        scale = torch.threshold(norm, 0, math.inf).clamp_min(1e-12).reciprocal().mul(x.shape[-1] ** 0.5)
        return cast(upcast * scale * self.weight, x.dtype)


class QueryBatchNorm(nn.Module):
    """Batch norm over `[tokens, num_features]`, whose statistics exclude padding and non-finite tokens.

    In training mode the statistics are reduced over `process_group` (default: all processes), so every rank
    of that group must call `forward`.
    """

    running_mean: Tensor
    running_var: Tensor
    momentum = 0.1
    eps = 1e-5

    def __init__(self, num_features: int, *, device: Any = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.process_group: Any = None
        self.weight = nn.Parameter(torch.empty(num_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight))
        for name in ("running_mean", "running_var"):
            self.register_buffer(
                name, torch.empty_like(self.weight, dtype=get_accumulation_dtype(self.weight.dtype))
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)
        self.running_mean.zero_()
        self.running_var.fill_(1)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        upcast = x.to(get_accumulation_dtype(x.dtype))
        if self.training:
            mean, var = self._compute_batch_statistics(upcast, mask)
        else:
            mean, var = self.running_mean.to(upcast.dtype), self.running_var.to(upcast.dtype)
        return torch.addcmul(self.bias, upcast - mean, (var + self.eps).rsqrt() * self.weight).to(x.dtype)

    def _compute_batch_statistics(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        is_valid = x.detach().square().sum(dim=1, keepdim=True).isfinite()
        if mask is not None:
            is_valid = is_valid & mask[:, None]
        local_sums = torch.cat([x.where(is_valid, 0).sum(dim=0), is_valid.sum(dim=0, dtype=x.dtype)])
        global_sums = all_reduce_with_grad(local_sums, self.process_group)
        token_count = global_sums[-1].detach()
        mean = global_sums[:-1] / token_count.clamp_min(1)
        squared_deviations = all_reduce_with_grad(
            (x - mean).where(is_valid, 0).square().sum(dim=0), self.process_group
        )

        if not is_recomputing():
            self._update_running_statistics(mean, squared_deviations, token_count)
        return mean, squared_deviations / token_count.clamp_min(1)

    @torch.no_grad()
    def _update_running_statistics(
        self, mean: Tensor, squared_deviations: Tensor, token_count: Tensor
    ) -> None:
        momentum = self.momentum * (token_count > 1).to(mean.dtype)
        unbiased_var = squared_deviations / (token_count - 1).clamp_min(1)
        for buffer, batch_value in ((self.running_mean, mean), (self.running_var, unbiased_var)):
            buffer.copy_(buffer.to(mean.dtype).lerp(batch_value, momentum))
