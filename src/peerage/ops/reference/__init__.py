"""The reference backend: each op in plain PyTorch, as its definition and as a fallback for any input."""

from typing import Any

from torch import aminmax as compute_min_max

from peerage.ops.reference.gather import gather_dot, gather_sum
from peerage.ops.reference.hashing import hash_ngrams
from peerage.ops.reference.rows import row_squares, row_sum, row_update
from peerage.ops.reference.topk import product_topk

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
    return True
