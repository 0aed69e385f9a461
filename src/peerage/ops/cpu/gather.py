"""The `gather_dot` and `gather_sum` kernels.

Both are memory-bound. They load four rows at once and prefetch upcoming rows, column by column, which keeps
as many cache misses in flight as a core supports.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerage.ops.cpu.launch import (
    Array,
    as_array,
    as_float32_array,
    jit_helper,
    jit_kernel,
    jit_serial,
    partition_range,
)
from peerage.ops.cpu.row_access import load_columns, prefetch_columns, store_columns
from peerage.ops.cpu.simd import NUM_LANES, multiply_add, splat_scalar, sum_lanes
from peerage.ops.hugepages import prefer_huge_pages

GROUP_SIZE = 4
type RowGroup = tuple[int, int, int, int]

_PREFETCH_BYTES = 8192


def compute_min_max(rows: Tensor) -> tuple[int, int]:
    """Return the minimum and maximum of `rows`."""
    return _compute_min_max(as_array(rows))


@jit_serial
def _compute_min_max(rows: Array) -> tuple[int, int]:
    flat_rows = rows.reshape(-1)
    minimum = maximum = flat_rows[0]
    for index in range(len(flat_rows)):
        minimum, maximum = min(minimum, flat_rows[index]), max(maximum, flat_rows[index])
    return minimum, maximum


def gather_dot(out: Tensor, table: Tensor, rows: Tensor, vectors: Tensor, tag: Tensor | None) -> None:
    _run_gather(gather_dot_kernel, out, table, rows, vectors)


def gather_sum(out: Tensor, table: Tensor, rows: Tensor, coefs: Tensor, tag: Tensor | None) -> None:
    _run_gather(gather_sum_kernel, out, table, rows, coefs)


def _run_gather(launch_kernel: Any, out: Tensor, table: Tensor, rows: Tensor, operand: Tensor) -> None:
    out_fp32 = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    prefer_huge_pages(out_fp32)
    multiply_adds = rows.numel() * table.shape[1]
    out_array, rows_array, operand_array = as_array(out_fp32), as_array(rows), as_float32_array(operand)
    if rows_array.ndim != 2:  # NumPy creates a view five times faster than PyTorch.
        num_tokens = out_array.size // out_array.shape[-1]
        out_array, rows_array, operand_array = (
            array.reshape(num_tokens, -1) for array in (out_array, rows_array, operand_array)
        )
    launch_kernel(out_array, as_array(table), rows_array, operand_array, multiply_adds=multiply_adds)
    if out_fp32 is not out:
        out.copy_(out_fp32)


@jit_kernel
def gather_dot_kernel(
    thread_index: int, num_threads: int, out: Array, table: Array, rows: Array, vectors: Array
) -> None:
    # The work is partitioned by row group, not by token, so that a single token also uses every thread.
    num_pairs, flat_rows, prefetch_distance = rows.shape[1], rows.reshape(-1), get_prefetch_distance(table)
    groups_per_token = -(-num_pairs // GROUP_SIZE)
    start_group, stop_group = partition_range(len(rows) * groups_per_token, thread_index, num_threads)
    token, start = start_group // groups_per_token, start_group % groups_per_token * GROUP_SIZE
    for _ in range(start_group, stop_group):
        stop, flat_index = min(start + GROUP_SIZE, num_pairs), token * num_pairs + start
        group, upcoming_group = (
            get_row_group(flat_rows, flat_index, token * num_pairs + stop),
            get_row_group(flat_rows, flat_index + prefetch_distance, len(flat_rows)),
        )
        dots = compute_group_dots(table, group, upcoming_group, vectors, token)
        for pair in range(start, stop):
            out[token, pair] = dots[pair - start] if rows[token, pair] >= 0 else 0
        token, start = (token + 1, 0) if stop == num_pairs else (token, stop)


@jit_kernel
def gather_sum_kernel(
    thread_index: int, num_threads: int, out: Array, table: Array, rows: Array, coefs: Array
) -> None:
    num_pairs, flat_rows, flat_coefs = rows.shape[1], rows.reshape(-1), coefs.reshape(-1)
    bos_token_id, stop_token = partition_range(len(rows), thread_index, num_threads)
    for token in range(bos_token_id, stop_token):
        sum_weighted_rows(
            out, token, table, flat_rows, flat_coefs, token * num_pairs, (token + 1) * num_pairs
        )


@jit_helper
def get_prefetch_distance(table: Array) -> int:
    """Return the prefetch distance for `table`, in rows."""
    return min(max(_PREFETCH_BYTES // max(table.strides[0], 1), GROUP_SIZE), 4 * GROUP_SIZE)


@jit_helper
def get_row_group(rows: Array, start: int, stop: int) -> RowGroup:
    """Return `rows[start : start + 4]` as valid indices: padded with `rows[stop - 1]`, and -1 set to 0."""
    last = stop - 1
    return (
        max(rows[min(start, last)], 0),
        max(rows[min(start + 1, last)], 0),
        max(rows[min(start + 2, last)], 0),
        max(rows[min(start + 3, last)], 0),
    )


@jit_helper
def prefetch_group(table: Array, group: RowGroup | None, column: int) -> None:
    if group is not None:
        prefetch_columns(table, group[0], column)
        prefetch_columns(table, group[1], column)
        prefetch_columns(table, group[2], column)
        prefetch_columns(table, group[3], column)


@jit_helper
def compute_group_dots(
    table: Array, group: RowGroup, upcoming_group: RowGroup | None, vectors: Array, token: int
) -> tuple[Any, ...]:
    """Return the dot products of the rows in `group` with `vectors[token]`, and prefetch `upcoming_group`."""
    dot0 = dot1 = dot2 = dot3 = splat_scalar(np.float32(0))
    # A packed row's scales follow its last column.
    prefetch_group(table, upcoming_group, vectors.shape[1])
    for column in range(0, vectors.shape[1], NUM_LANES):
        prefetch_group(table, upcoming_group, column)
        x = load_columns(vectors, token, column)
        dot0 = multiply_add(load_columns(table, group[0], column), x, dot0)
        dot1 = multiply_add(load_columns(table, group[1], column), x, dot1)
        dot2 = multiply_add(load_columns(table, group[2], column), x, dot2)
        dot3 = multiply_add(load_columns(table, group[3], column), x, dot3)
    return sum_lanes(dot0), sum_lanes(dot1), sum_lanes(dot2), sum_lanes(dot3)


@jit_helper
def sum_weighted_rows(
    out: Array, out_row: int, table: Array, rows: Array, coefs: Array, start: int, stop: int
) -> None:
    """Set `out[out_row] = Σ coefs[i] · table[rows[i]]` over `i` in `range(start, stop)`, skipping row -1."""
    width, prefetch_distance, unused_noise_key, zeros = (
        out.shape[1],
        get_prefetch_distance(table),
        np.uint32(0),
        splat_scalar(np.float32(0)),
    )
    first_pair = pair0 = _find_valid_pair(rows, start, stop)
    if first_pair >= stop:
        out[out_row] = 0
    while pair0 < stop:
        pair1 = _find_valid_pair(rows, pair0 + 1, stop)
        pair2 = _find_valid_pair(rows, pair1 + 1, stop)
        pair3 = _find_valid_pair(rows, pair2 + 1, stop)
        clamped1, clamped2, clamped3 = min(pair1, stop - 1), min(pair2, stop - 1), min(pair3, stop - 1)
        row0, row1, row2, row3 = rows[pair0], rows[clamped1], rows[clamped2], rows[clamped3]
        coef0, coef1, coef2, coef3 = (
            splat_scalar(coefs[pair0]),
            splat_scalar(coefs[clamped1]),
            splat_scalar(coefs[clamped2]),
            splat_scalar(coefs[clamped3]),
        )
        upcoming_group = get_row_group(rows, pair0 + prefetch_distance, len(rows))
        prefetch_group(table, upcoming_group, width)
        for column in range(0, width, NUM_LANES):
            prefetch_group(table, upcoming_group, column)
            sums = zeros if pair0 == first_pair else load_columns(out, out_row, column)
            sums = multiply_add(load_columns(table, row0, column), coef0, sums)
            if pair1 < stop:
                sums = multiply_add(load_columns(table, row1, column), coef1, sums)
            if pair2 < stop:
                sums = multiply_add(load_columns(table, row2, column), coef2, sums)
            if pair3 < stop:
                sums = multiply_add(load_columns(table, row3, column), coef3, sums)
            store_columns(out, out_row, column, sums, unused_noise_key)
        pair0 = _find_valid_pair(rows, pair3 + 1, stop)


@jit_helper
def _find_valid_pair(rows: Array, index: int, stop: int) -> int:
    """Advance `index` past the pairs whose row is -1, up to `stop`, and return it."""
    while index < stop and rows[index] < 0:
        index += 1
    return index
