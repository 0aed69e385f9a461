"""The `row_*` kernels, which operate on a factored gradient.

The pairs are sorted by row. Each unique row is assigned to one lane (a row of a program's tile), which sums
its pairs and is its only writer. To limit the serial work for a frequently selected row, short segments of
`_SEGMENT_LENGTH` pairs and long segments of `_SEGMENT_LENGTH²` pairs that lie within one row are summed
first, in parallel. There are no atomics, so results are bitwise deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from peerage.ops.sort_cache import get_sorted_pairs
from peerage.ops.triton.gather import load_rows
from peerage.ops.triton.launch import get_block_size, launch_kernel
from peerage.ops.triton.rounding import round_stochastically
from peerage.ops.triton.sorting import sort_pairs

MAX_WIDTH = 8192  # A program holds whole rows in its registers.

_SEGMENT_LENGTH = 64
# A program uses one warp where possible, because each warp would repeat the index computations.
_WARP_ELEMENTS = 1024


def row_sum(out: Tensor, rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> None:
    _launch_row_kernel(_row_sum_kernel, rows, coefs, vectors, num_rows, out, SQUARED_NORMS=False)


def row_squares(out: Tensor, rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> None:
    _launch_row_kernel(_row_sum_kernel, rows, coefs, vectors, num_rows, out, SQUARED_NORMS=True)


def row_update(
    table: Tensor,
    moments: Tensor,
    rows: Tensor,
    coefs: Tensor,
    vectors: Tensor,
    lr: float,
    beta: float,
    eps: float,
    weight_decay: float,
    seed: int,
    mean_squares: Tensor | None,
    lr_scale: Tensor | None = None,
    seed_offset: Tensor | None = None,
) -> None:
    scalar_args = float(lr), float(1 - beta), float(eps), float(weight_decay), seed
    contiguous_mean_squares = None if mean_squares is None else mean_squares.contiguous()
    _launch_row_kernel(
        _row_update_kernel,
        rows,
        coefs,
        vectors,
        len(table),
        table,
        moments,
        contiguous_mean_squares,
        lr_scale,
        seed_offset,
        *scalar_args,
    )


def _launch_row_kernel(
    kernel: Any, rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int, *args: Any, **constants: Any
) -> None:
    total_pairs, width = rows.numel(), vectors.shape[1]
    block_width = get_block_size(width, 16, MAX_WIDTH)
    block_rows = get_block_size(_WARP_ELEMENTS // block_width, 1, 32)
    config = {
        "NUM_PAIRS": rows.shape[1],
        "WIDTH": width,
        "SEGMENT_LENGTH": _SEGMENT_LENGTH,
        "BLOCK_ROWS": block_rows,
        "BLOCK_WIDTH": block_width,
    }
    config["num_warps"] = max(block_width // _WARP_ELEMENTS, 1)
    config["maxnreg"] = 128  # By default, ptxas would spill registers to raise occupancy by one program.

    sorted_rows, sort_order, last_indices = get_sorted_pairs(sort_pairs, rows, num_rows)
    num_short_segments, num_long_segments = total_pairs // _SEGMENT_LENGTH, total_pairs // _SEGMENT_LENGTH**2
    segment_sums = vectors.new_empty(num_short_segments + num_long_segments + 1, width, dtype=torch.float32)
    pair_args = sorted_rows, sort_order, coefs.contiguous(), vectors.contiguous(), segment_sums, total_pairs
    launch_kernel(_segment_sum_kernel, num_short_segments, *pair_args, **config, IS_LONG=False)
    launch_kernel(_segment_sum_kernel, num_long_segments, *pair_args, **config, IS_LONG=True)

    num_lanes = len(last_indices)
    launch_kernel(
        kernel,
        triton.cdiv(num_lanes, block_rows),
        *pair_args,
        last_indices,
        num_lanes,
        *args,
        **config,
        **constants,
    )


@triton.jit
def _load_pair_gradients(
    sort_order: tl.tensor,
    coefs: tl.tensor,
    vectors: tl.tensor,
    sorted_indices: tl.tensor,
    mask: tl.tensor,
    columns: tl.tensor,
    NUM_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the gradient term `coef * vector` of each pair in `sort_order[sorted_indices]`."""
    pair = tl.load(sort_order + sorted_indices, mask, other=0)
    coef = tl.load(coefs + pair, mask, other=0.0).to(tl.float32)
    return coef[:, None] * load_rows(vectors, pair // NUM_PAIRS, mask, columns, WIDTH)


@triton.jit(do_not_specialize=["total_pairs"])
def _segment_sum_kernel(
    sorted_rows: tl.tensor,
    sort_order: tl.tensor,
    coefs: tl.tensor,
    vectors: tl.tensor,
    segment_sums: tl.tensor,
    total_pairs: tl.tensor,
    NUM_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENT_LENGTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    IS_LONG: tl.constexpr,
) -> None:
    """Sum `SEGMENT_LENGTH` pairs, or that many short segments if `IS_LONG`.

    `segment_sums` holds the short segments' sums, followed by the long segments' sums.
    """
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_WIDTH)
    length: tl.constexpr = SEGMENT_LENGTH * SEGMENT_LENGTH if IS_LONG else SEGMENT_LENGTH
    row = tl.load(sorted_rows + index * length)
    if (row >= 0) & (row == tl.load(sorted_rows + index * length + length - 1)):
        accumulator = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
        for start in range(0, SEGMENT_LENGTH, BLOCK_ROWS):
            offsets = start + tl.arange(0, BLOCK_ROWS)
            if IS_LONG:
                accumulator += load_rows(
                    segment_sums, index * SEGMENT_LENGTH + offsets, offsets < SEGMENT_LENGTH, columns, WIDTH
                )
            else:
                accumulator += _load_pair_gradients(
                    sort_order,
                    coefs,
                    vectors,
                    index * SEGMENT_LENGTH + offsets,
                    offsets < SEGMENT_LENGTH,
                    columns,
                    NUM_PAIRS,
                    WIDTH,
                )
        out_row = total_pairs // SEGMENT_LENGTH + index if IS_LONG else index
        tl.store(segment_sums + out_row * WIDTH + columns, tl.sum(accumulator, 0), columns < WIDTH)


@triton.jit
def _load_lane_rows(
    sorted_rows: tl.tensor, last_indices: tl.tensor, num_lanes: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each lane's row (-1 if it has none), and the start and stop of its pairs in sorted order."""
    lanes = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    start = tl.load(last_indices + lanes - 1, (lanes > 0) & (lanes < num_lanes), other=-1) + 1
    stop = tl.load(last_indices + lanes, lanes < num_lanes, other=-1) + 1
    return tl.load(sorted_rows + start, start < stop, other=-1).to(tl.int64), start, stop


@triton.jit
def _sum_row_gradients(
    sort_order: tl.tensor,
    coefs: tl.tensor,
    vectors: tl.tensor,
    segment_sums: tl.tensor,
    total_pairs: tl.tensor,
    row: tl.tensor,
    sorted_index: tl.tensor,
    stop: tl.tensor,
    columns: tl.tensor,
    NUM_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENT_LENGTH: tl.constexpr,
) -> tl.tensor:
    """Return the gradient of each lane's row, summed over its pairs from `sorted_index` to `stop`."""
    accumulator, is_active = tl.zeros((row.shape[0], columns.shape[0]), tl.float32), row >= 0
    while tl.max(is_active.to(tl.int32)) > 0:
        at_segment = (
            is_active & (sorted_index % SEGMENT_LENGTH == 0) & (sorted_index + SEGMENT_LENGTH <= stop)
        )
        at_long_segment = (
            at_segment
            & (sorted_index % (SEGMENT_LENGTH * SEGMENT_LENGTH) == 0)
            & (sorted_index + SEGMENT_LENGTH * SEGMENT_LENGTH <= stop)
        )
        accumulator += _load_pair_gradients(
            sort_order, coefs, vectors, sorted_index, is_active & ~at_segment, columns, NUM_PAIRS, WIDTH
        )
        if tl.max(at_segment.to(tl.int32)) > 0:
            segment = tl.where(
                at_long_segment,
                total_pairs // SEGMENT_LENGTH + sorted_index // (SEGMENT_LENGTH * SEGMENT_LENGTH),
                sorted_index // SEGMENT_LENGTH,
            )
            accumulator += load_rows(segment_sums, segment, at_segment, columns, WIDTH)
        sorted_index += tl.where(
            at_long_segment, SEGMENT_LENGTH * SEGMENT_LENGTH, tl.where(at_segment, SEGMENT_LENGTH, 1)
        )
        is_active &= sorted_index < stop
    return accumulator


@triton.jit
def _store_rows(
    table: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    tl.store(
        table + rows[:, None] * WIDTH + columns[None, :], values, mask[:, None] & (columns < WIDTH)[None, :]
    )


@triton.jit(do_not_specialize=["total_pairs", "num_lanes"])
def _row_sum_kernel(
    sorted_rows: tl.tensor,
    sort_order: tl.tensor,
    coefs: tl.tensor,
    vectors: tl.tensor,
    segment_sums: tl.tensor,
    total_pairs: tl.tensor,
    last_indices: tl.tensor,
    num_lanes: tl.tensor,
    out: tl.tensor,
    NUM_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENT_LENGTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    SQUARED_NORMS: tl.constexpr,
) -> None:
    row, start, stop = _load_lane_rows(sorted_rows, last_indices, num_lanes, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_WIDTH)
    grad = _sum_row_gradients(
        sort_order,
        coefs,
        vectors,
        segment_sums,
        total_pairs,
        row,
        start,
        stop,
        columns,
        NUM_PAIRS,
        WIDTH,
        SEGMENT_LENGTH,
    )
    if SQUARED_NORMS:
        tl.store(out + row, tl.sum(grad * grad, 1), row >= 0)
    else:
        _store_rows(out, row, row >= 0, columns, grad, WIDTH)


@triton.jit(do_not_specialize=["total_pairs", "num_lanes", "seed"])
def _row_update_kernel(
    sorted_rows: tl.tensor,
    sort_order: tl.tensor,
    coefs: tl.tensor,
    vectors: tl.tensor,
    segment_sums: tl.tensor,
    total_pairs: tl.tensor,
    last_indices: tl.tensor,
    num_lanes: tl.tensor,
    table: tl.tensor,
    moments: tl.tensor,
    mean_squares: tl.tensor,
    lr_scale: tl.tensor,
    seed_offset: tl.tensor,
    lr: tl.tensor,
    one_minus_beta: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    seed: tl.tensor,
    NUM_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENT_LENGTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row, start, stop = _load_lane_rows(sorted_rows, last_indices, num_lanes, BLOCK_ROWS)
    if tl.max(row) < 0:
        return
    columns = tl.arange(0, BLOCK_WIDTH)
    # These loads are issued first, so that their latency overlaps with summing the gradient.
    weights = load_rows(table, row, row >= 0, columns, WIDTH)
    bias_correction = tl.load(moments + 2 * row, row >= 0, other=1.0)
    second_moment = tl.load(moments + 2 * row + 1, row >= 0, other=1.0)
    grad = _sum_row_gradients(
        sort_order,
        coefs,
        vectors,
        segment_sums,
        total_pairs,
        row,
        start,
        stop,
        columns,
        NUM_PAIRS,
        WIDTH,
        SEGMENT_LENGTH,
    )

    if mean_squares is None:
        mean_square = tl.sum(grad * grad, 1) / WIDTH
    else:
        mean_square = tl.load(mean_squares + row, row >= 0, other=0.0).to(tl.float32)
    has_gradient = (row >= 0) & (mean_square != 0)
    is_adagrad = one_minus_beta == 0
    bias_correction = tl.where(is_adagrad, 1.0, bias_correction + one_minus_beta * (1 - bias_correction))
    second_moment += tl.where(is_adagrad, mean_square, one_minus_beta * (mean_square - second_moment))
    if lr_scale is not None:
        lr *= tl.load(lr_scale).to(tl.float32)
    step_sizes = lr / (tl.sqrt(second_moment / bias_correction) + eps)
    weights = (1 - lr * weight_decay) * weights - step_sizes[:, None] * grad
    if table.dtype.element_ty != tl.float32:
        if seed_offset is not None:
            seed += tl.load(seed_offset)
        weights = round_stochastically(weights, table.dtype.element_ty, seed, row, columns)
    tl.debug_barrier()  # Every warp of a row reads its moments, and one writes them.
    tl.store(moments + 2 * row, bias_correction, has_gradient)
    tl.store(moments + 2 * row + 1, second_moment, has_gradient)
    _store_rows(table, row, has_gradient, columns, weights, WIDTH)
