"""The Muon update (Jordan et al., 2024).

It equals that of `torch.optim.Muon`, which always orthogonalizes in bf16 and one matrix at a time. Most CPUs
emulate bf16, so this one uses fp32 there, and it batches the matrices of equal shape.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_MIN_NORM = 1e-7


def apply_muon_update(
    weights: list[Tensor],
    grads: list[Tensor],
    momentum_buffers: list[Tensor],
    *,
    lr: float | Tensor,
    momentum: float,
    weight_decay: float,
) -> None:
    """Update `weights` and `momentum_buffers` in place. A weight is a matrix or a batch of matrices."""
    batches: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for weight, grad, buffer in zip(weights, grads, momentum_buffers, strict=True):
        nesterov_update = grad.lerp(buffer.lerp_(grad, 1 - momentum), momentum)
        batches[weight.shape, weight.dtype, weight.device].append((weight, nesterov_update))
    decay_factor = 1 - lr * weight_decay
    for (shape, dtype, _), entries in batches.items():
        updates = torch.stack([update for _, update in entries])
        updates = orthogonalize(updates.flatten(0, -3)).reshape(updates.shape).to(dtype)
        updates *= lr * math.sqrt(max(1, shape[-2] / shape[-1]))
        for (weight, _), update in zip(entries, updates, strict=True):
            weight.mul_(decay_factor).sub_(update)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `[batch, rows, columns]` with each matrix's singular values moved close to 1."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the shorter side is smaller.
        return orthogonalize(matrices.mT).mT
    x = matrices if matrices.is_cpu else matrices.bfloat16()
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(_MIN_NORM)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
