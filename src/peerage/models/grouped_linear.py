"""A linear layer with a different weight for each group of consecutive tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from peerage import ops

_ALIGNMENT = 8  # The kernel requires rows that are a multiple of 16 bytes.


def has_grouped_kernel(weights: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `apply_grouped_linear` in `dtype` runs as one kernel, without host synchronization."""
    is_aligned = all(size % _ALIGNMENT == 0 for size in weights.shape[1:])
    return dtype == torch.bfloat16 and is_aligned and _supports_device(weights.device)


def _supports_device(device: torch.device) -> bool:
    # On other GPUs, `F.grouped_mm` is a loop that reads the offsets on the host.
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10)


def apply_grouped_linear(x: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
    """Multiply the rows of `x` from `group_ends[i - 1]` to `group_ends[i]` by `weights[i].T`.

    `x` is `[tokens, in_features]`, `weights` is `[groups, out_features, in_features]`, and `group_ends` is
    int32 and ends with `tokens`.
    """
    dtype = ops.get_activation_dtype(x)
    if not (len(x) and has_grouped_kernel(weights, dtype)):
        groups = x.tensor_split(group_ends[:-1].tolist())
        return torch.cat([ops.linear(*pair) for pair in zip(groups, weights.unbind(), strict=True)])
    weights = ops.cast(weights, dtype)
    if torch.is_grad_enabled():  # On Blackwell, the kernel leaves an empty group's gradient uninitialized.
        is_used = group_ends.diff(prepend=group_ends.new_zeros(1)) > 0
        weights = weights.where(is_used[:, None, None], 0)
    return F.grouped_mm(ops.cast(x, dtype), weights.mT, offs=group_ends)
