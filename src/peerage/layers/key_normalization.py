"""Centering each set of sub-keys, and scaling each sub-key to unit L2 norm."""

from typing import Any

import torch
from torch import Tensor

from peerage.utils import torch_compat

_MIN_NORM = 1e-12  # As in `F.normalize`.


def normalize_keys(keys: Tensor, sizes: list[int]) -> Tensor:
    """Normalize `keys`, `[key sets, sum(sizes), width]`."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_compat.may_have_transform()  # type: ignore[attr-defined]
    if is_traced or not (torch.is_grad_enabled() and keys.requires_grad):
        return _compute_unit_keys(keys, sizes)[0]
    return _NormalizeKeys.apply(keys, sizes)


class _NormalizeKeys(torch.autograd.Function):
    """Its backward pass has less than half of the ops that autograd would derive."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, sizes: list[int]) -> Tensor:
        unit_keys, norms = _compute_unit_keys(keys, sizes)
        ctx.sizes = sizes
        ctx.save_for_backward(keys, unit_keys, norms)
        return unit_keys

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        keys, unit_keys, norms = ctx.saved_tensors
        if torch.is_grad_enabled():  # Double backward needs the graph of the norms.
            unit_keys, norms = _compute_unit_keys(keys, ctx.sizes)
        projections = (grad * unit_keys).sum(dim=2, keepdim=True)
        return _center_key_sets(grad.addcmul(unit_keys, projections, value=-1) / norms, ctx.sizes), None


def _compute_unit_keys(keys: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    centered = _center_key_sets(keys, sizes)
    norms = torch.linalg.vector_norm(centered, dim=2, keepdim=True).clamp_min(_MIN_NORM)
    return centered / norms, norms


def _center_key_sets(keys: Tensor, sizes: list[int]) -> Tensor:
    if min(sizes) == max(sizes):
        key_sets = keys.unflatten(1, (len(sizes), sizes[0]))
        return (key_sets - key_sets.mean(dim=2, keepdim=True)).flatten(1, 2)
    return torch.cat(
        [key_set - key_set.mean(dim=1, keepdim=True) for key_set in keys.split(sizes, dim=1)], dim=1
    )
