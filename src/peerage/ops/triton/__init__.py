"""The Triton backend: kernels for fp32, bf16 and fp16 on NVIDIA Ampere and newer GPUs.

No op synchronizes with the host: grid sizes depend only on shapes, never on tensor values.
"""

from typing import Any

import torch
from torch import Tensor

from peerage.ops.reference import compute_min_max
from peerage.ops.triton.gather import gather_dot, gather_sum
from peerage.ops.triton.hashing import hash_ngrams
from peerage.ops.triton.launch import supports_device
from peerage.ops.triton.rows import MAX_WIDTH, row_squares, row_sum, row_update
from peerage.ops.triton.topk import MAX_K, product_topk

__all__ = [
    "compute_min_max",
    "gather_dot",
    "gather_sum",
    "hash_ngrams",
    "product_topk",
    "row_squares",
    "row_sum",
    "row_update",
    "supports_call",
]


def supports_call(op: str, *args: Any) -> bool:
    """Return whether the kernels support `op` with `args`. If not, the reference backend runs the call."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not supports_device(tensors[0].device) or any(
        tensor.dtype == torch.float64 or tensor.shape[-1:] == (0,) for tensor in tensors
    ):
        return False
    if op == "product_topk":
        return args[3] <= MAX_K
    if op in ("gather_dot", "gather_sum", "row_update") and not args[0].is_contiguous():
        return False
    return not op.startswith("row_") or args[4 if op == "row_update" else 2].shape[1] <= MAX_WIDTH
