"""The CPU backend: Numba kernels for fp32, bf16 and packed tables in host memory."""

import math
from typing import Any

import torch

from peerage.ops.cpu.checksum import compute_checksum
from peerage.ops.cpu.fused import run_fused
from peerage.ops.cpu.gather import compute_min_max, gather_dot, gather_sum
from peerage.ops.cpu.rows import row_squares, row_sum, row_update
from peerage.ops.cpu.sorting import MAX_PAIRS, MAX_ROWS
from peerage.ops.cpu.topk import MAX_EXPERTS, MAX_K, product_topk

__all__ = [
    "compute_checksum",
    "compute_min_max",
    "gather_dot",
    "gather_sum",
    "product_topk",
    "row_squares",
    "row_sum",
    "row_update",
    "run_fused",
    "supports_call",
]


def supports_call(op: str, *args: Any) -> bool:
    """Return whether the kernels support `op` with `args`. If not, the reference backend runs the call."""
    if op == "hash_ngrams":  # It has too little work to repay its compilation.
        return False
    if not args[0].is_cpu or torch.float64 in [getattr(arg, "dtype", None) for arg in args]:
        return False
    if op == "product_topk":
        _, _, sizes, k, _ = args
        return k <= MAX_K and math.prod(sizes) <= MAX_EXPERTS
    if op in ("row_sum", "row_squares"):
        return args[0].numel() <= MAX_PAIRS and args[3] <= MAX_ROWS
    table = args[0]
    if op == "row_update" and (args[2].numel() > MAX_PAIRS or len(table) > MAX_ROWS):
        return False
    return table.dtype != torch.float16 and table.is_contiguous()
