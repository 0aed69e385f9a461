"""Sorting a layer's row indices once per step.

Each `row_*` op sorts its pairs by row. The gradients of a layer's tables share one private copy of the
indices, which nothing modifies, and a backend's sort of that copy is kept for as long as the copy exists.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from peerage.ops.tokens import flatten_tokens
from peerage.utils import torch_compat


class _SortCache(NamedTuple):
    is_captured: bool
    results: dict[tuple[Callable[..., Any], int], Any]


_sort_caches = WeakTensorKeyDictionary()
_shared_copies = WeakTensorKeyDictionary()


def enable_sort_cache(rows: Tensor) -> Tensor:
    """Cache the sorts of `rows`, a new tensor that will never be modified, and return it."""
    if _is_eager(rows):
        _sort_caches[rows] = _SortCache(_is_capturing(rows), {})
    return rows


def get_sorted_pairs[T](sort_pairs: Callable[[Tensor, int], T], rows: Tensor, num_rows: int) -> T:
    """Return `sort_pairs(rows, num_rows)`, from the cache if `rows` has one."""
    cache = _sort_caches.get(rows)
    # Replaying a CUDA graph overwrites the tensors that were created during its capture, and no others.
    if cache is None or cache.is_captured != _is_capturing(rows):
        return sort_pairs(rows, num_rows)
    if (sort_pairs, num_rows) not in cache.results:
        cache.results[sort_pairs, num_rows] = sort_pairs(rows, num_rows)
    return cache.results[sort_pairs, num_rows]


def copy_rows(rows: Tensor) -> Tensor:
    """Return a `[tokens, pairs]` copy of `rows` with a sort cache. One backward pass copies `rows` once."""
    pass_id = torch_compat.get_backward_pass_id() if _is_eager(rows) else None
    if pass_id is None:
        return enable_sort_cache(flatten_tokens(rows.clone()))
    # The version alone is insufficient, because a write through NumPy or `.data` does not change it.
    key = pass_id, torch_compat.get_version(rows)
    saved_key, reference = _shared_copies.get(rows, (None, None))
    if saved_key != key or (copy := reference()) is None:
        copy = enable_sort_cache(flatten_tokens(rows.clone()))
        _shared_copies[rows] = key, weakref.ref(copy)
    return copy


def _is_eager(rows: Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(rows) is Tensor


def _is_capturing(rows: Tensor) -> bool:
    return rows.is_cuda and torch.cuda.is_current_stream_capturing()
