"""Sorting a factored gradient's pairs by row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from peerage.ops.triton.bounds import ASSERT_OPTIONS, assert_valid_rows, load_row_indices
from peerage.ops.triton.launch import launch_kernel

_BLOCK_SIZE = 1024


class SortedPairs(NamedTuple):
    """The pairs' rows in ascending order, their indices into `rows.flatten()`, and each row's last pair.

    Reading the number of unique rows would synchronize with the host, so `last_indices` is sized for an
    upper bound, and padded by repeating its last entry.
    """

    rows: Tensor
    order: Tensor
    last_indices: Tensor


def sort_pairs(rows: Tensor, num_rows: int) -> SortedPairs:
    # Radix sort is twice as fast on int32 as on int64.
    total_pairs = rows.numel()
    sort_keys = rows.new_empty(total_pairs, dtype=torch.int32 if num_rows < 2**31 else torch.int64)
    launch_kernel(
        _copy_valid_rows_kernel,
        triton.cdiv(total_pairs, _BLOCK_SIZE),
        sort_keys,
        rows.contiguous(),
        total_pairs,
        num_rows,
        BLOCK_SIZE=_BLOCK_SIZE,
        **ASSERT_OPTIONS,
    )
    sorted_rows, order = sort_keys.sort(stable=True)
    if total_pairs < 2:
        return SortedPairs(sorted_rows, order, order)
    is_last = sorted_rows[:-1] != sorted_rows[1:]
    last_indices = is_last.nonzero_static(size=min(total_pairs, num_rows + 1), fill_value=total_pairs - 1)
    return SortedPairs(sorted_rows, order, last_indices[:, 0])


@triton.jit(do_not_specialize=["total_pairs", "num_rows"])
def _copy_valid_rows_kernel(
    out: tl.tensor, rows: tl.tensor, total_pairs: tl.tensor, num_rows: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row, is_valid = load_row_indices(rows + pairs, pairs < total_pairs, num_rows)
    tl.store(out + pairs, row, pairs < total_pairs)
    assert_valid_rows(is_valid)
