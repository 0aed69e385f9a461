"""The `row_*` kernels, which operate on a factored gradient. `sorting` assigns each row to one thread."""

import numpy as np
from torch import Tensor

from peerage.ops.cpu.gather import (
    GROUP_SIZE,
    get_prefetch_distance,
    get_row_group,
    prefetch_group,
    sum_weighted_rows,
)
from peerage.ops.cpu.launch import Array, allocate_aligned, as_array, as_float32_array, jit_helper, jit_kernel
from peerage.ops.cpu.row_access import load_columns, prefetch_columns, store_columns
from peerage.ops.cpu.simd import NUM_LANES, multiply_add, multiply_vectors, splat_scalar, sum_lanes
from peerage.ops.cpu.sorting import (
    collect_thread_pairs,
    find_segment_end,
    get_thread_pairs,
    sort_pairs,
    unpack_pairs,
)
from peerage.ops.host_scalars import read_lr_and_seed
from peerage.ops.sort_cache import get_sorted_pairs

_MAX_UNSORTED_ELEMENTS = 1 << 18
_MOMENT_PREFETCH_DISTANCE = 16
_SUM_QUEUE_SIZE = 64  # The number of summed row gradients that stay in the CPU cache until they are applied.


def row_sum(out: Tensor, rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> None:
    # For a small output, such as a router's sub-keys, sorting would dominate the cost.
    is_small = out.numel() <= _MAX_UNSORTED_ELEMENTS
    pairs = np.empty(0, np.int64) if is_small else get_sorted_pairs(sort_pairs, rows, num_rows)
    arrays = as_array(out), as_array(rows), pairs, as_float32_array(coefs), as_float32_array(vectors)
    _row_sum_kernel(*arrays, multiply_adds=rows.numel() * vectors.shape[1])


def row_squares(out: Tensor, rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> None:
    arrays = as_array(out), *_as_sorted_arrays(rows, coefs, vectors, num_rows)
    _row_squares_kernel(*arrays, multiply_adds=rows.numel() * vectors.shape[1])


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
    lr, seed = read_lr_and_seed(lr, seed, lr_scale, seed_offset)
    mean_squares_array = np.empty(0, np.float32) if mean_squares is None else as_float32_array(mean_squares)
    factor_arrays = _as_sorted_arrays(rows, coefs, vectors, len(table))
    arrays = as_array(table), as_array(moments), mean_squares_array, *factor_arrays
    _row_update_kernel(
        *arrays, lr, beta, eps, weight_decay, seed, multiply_adds=rows.numel() * vectors.shape[1]
    )


def _as_sorted_arrays(
    rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int
) -> tuple[Array, Array, Array]:
    return get_sorted_pairs(sort_pairs, rows, num_rows), as_float32_array(coefs), as_float32_array(vectors)


@jit_kernel
def _row_sum_kernel(
    thread_index: int, num_threads: int, out: Array, rows: Array, pairs: Array, coefs: Array, vectors: Array
) -> None:
    if out.size <= _MAX_UNSORTED_ELEMENTS:
        rows, tokens, coefs = unpack_pairs(collect_thread_pairs(thread_index, num_threads, rows)[0], coefs)
        for pair in range(len(rows)):
            row, token, coef = rows[pair], tokens[pair], splat_scalar(coefs[pair])
            for column in range(0, out.shape[1], NUM_LANES):
                sums = multiply_add(
                    load_columns(vectors, token, column), coef, load_columns(out, row, column)
                )
                store_columns(out, row, column, sums, np.uint32(0))
        return
    rows, tokens, coefs = get_thread_pairs(thread_index, num_threads, pairs, coefs)
    start = 0
    while start < len(rows):
        stop = find_segment_end(rows, start)
        sum_weighted_rows(out, rows[start], vectors, tokens, coefs, start, stop)
        start = stop


@jit_kernel
def _row_squares_kernel(
    thread_index: int, num_threads: int, out: Array, pairs: Array, coefs: Array, vectors: Array
) -> None:
    rows, tokens, coefs = get_thread_pairs(thread_index, num_threads, pairs, coefs)
    squared_norms, sums = np.full(len(vectors), -1, np.float32), allocate_aligned(1, vectors.shape[1])
    start = 0
    while start < len(rows):
        stop = find_segment_end(rows, start)
        if stop - start == 1:
            out[rows[start]] = _compute_pair_squared_norm(vectors, squared_norms, tokens[start], coefs[start])
        else:
            sum_weighted_rows(sums, 0, vectors, tokens, coefs, start, stop)
            out[rows[start]] = _compute_squared_norm(sums, 0)
        start = stop


@jit_kernel
def _row_update_kernel(
    thread_index: int,
    num_threads: int,
    table: Array,
    moments: Array,
    mean_squares: Array,
    pairs: Array,
    coefs: Array,
    vectors: Array,
    lr: float,
    beta: float,
    eps: float,
    weight_decay: float,
    seed: int,
) -> None:
    width, decay_factor = table.shape[1], np.float32(1 - lr * weight_decay)
    rows, tokens, coefs = get_thread_pairs(thread_index, num_threads, pairs, coefs)
    squared_norms, sums = np.full(len(vectors), -1, np.float32), allocate_aligned(_SUM_QUEUE_SIZE, width)

    # Updates are queued and applied four rows at a time. A row with a single pair needs no sum: its gradient
    # is a multiple of that token's vector. The queue of those rows reuses the prefix of the sorted arrays
    # that has already been read.
    single_queue, num_single = (rows, tokens, coefs), 0
    sum_queue = (
        np.empty(_SUM_QUEUE_SIZE, np.int64),
        np.arange(_SUM_QUEUE_SIZE).astype(np.int32),
        np.empty(_SUM_QUEUE_SIZE, np.float32),
    )
    num_summed = stop = 0
    while stop < len(rows):
        start, stop = stop, find_segment_end(rows, stop)
        row = rows[start]
        prefetch_columns(moments, rows[min(start + _MOMENT_PREFETCH_DISTANCE, len(rows) - 1)], 0)
        if stop - start == 1:
            squared_norm = _compute_pair_squared_norm(vectors, squared_norms, tokens[start], coefs[start])
        else:
            sum_weighted_rows(sums, num_summed, vectors, tokens, coefs, start, stop)
            squared_norm = _compute_squared_norm(sums, num_summed)
        mean_square = mean_squares[row] if len(mean_squares) else squared_norm / width
        if mean_square == 0:
            continue

        if beta == 1:
            bias_correction, second_moment = 1.0, np.float64(moments[row, 1]) + mean_square
        else:
            bias_correction = beta * moments[row, 0] + (1 - beta)
            second_moment = beta * moments[row, 1] + (1 - beta) * mean_square
        moments[row, 0], moments[row, 1] = bias_correction, second_moment
        step_size = -lr / (np.sqrt(second_moment / bias_correction) + eps)
        if stop - start == 1:
            rows[num_single], tokens[num_single], coefs[num_single] = (
                row,
                tokens[start],
                step_size * coefs[start],
            )
            num_single += 1
        else:
            sum_queue[0][num_summed], sum_queue[2][num_summed] = row, step_size
            num_summed += 1
        if num_summed == _SUM_QUEUE_SIZE:
            _update_rows(table, decay_factor, sum_queue, num_summed, sums, seed)
            num_summed = 0
    _update_rows(table, decay_factor, sum_queue, num_summed, sums, seed)
    _update_rows(table, decay_factor, single_queue, num_single, vectors, seed)


@jit_helper
def _update_rows(
    table: Array, decay_factor: np.float32, queue: tuple[Array, ...], count: int, source: Array, seed: int
) -> None:
    """Set `table[row] = decay_factor · table[row] + step_size · source[index]` for `count` queue entries."""
    rows, indices, step_sizes = queue
    decay, prefetch_distance, last = splat_scalar(decay_factor), get_prefetch_distance(table), count - 1
    for start in range(0, count, GROUP_SIZE):
        row0, row1, row2, row3 = get_row_group(rows, start, count)
        index0, index1, index2, index3 = get_row_group(indices, start, count)
        step0, step1 = splat_scalar(step_sizes[start]), splat_scalar(step_sizes[min(start + 1, last)])
        step2, step3 = (
            splat_scalar(step_sizes[min(start + 2, last)]),
            splat_scalar(step_sizes[min(start + 3, last)]),
        )
        noise0, noise1, noise2, noise3 = (
            _compute_noise_key(seed, row0),
            _compute_noise_key(seed, row1),
            _compute_noise_key(seed, row2),
            _compute_noise_key(seed, row3),
        )
        upcoming_rows, upcoming_indices = (
            get_row_group(rows, start + prefetch_distance, count),
            get_row_group(indices, start + prefetch_distance, count),
        )
        for column in range(0, table.shape[1], NUM_LANES):
            prefetch_group(table, upcoming_rows, column)
            prefetch_group(source, upcoming_indices, column)
            # All loads precede the stores, so a row that is repeated as padding is updated only once.
            weight0 = multiply_add(
                load_columns(source, index0, column),
                step0,
                multiply_vectors(load_columns(table, row0, column), decay),
            )
            weight1 = multiply_add(
                load_columns(source, index1, column),
                step1,
                multiply_vectors(load_columns(table, row1, column), decay),
            )
            weight2 = multiply_add(
                load_columns(source, index2, column),
                step2,
                multiply_vectors(load_columns(table, row2, column), decay),
            )
            weight3 = multiply_add(
                load_columns(source, index3, column),
                step3,
                multiply_vectors(load_columns(table, row3, column), decay),
            )
            store_columns(table, row0, column, weight0, noise0)
            store_columns(table, row1, column, weight1, noise1)
            store_columns(table, row2, column, weight2, noise2)
            store_columns(table, row3, column, weight3, noise3)


@jit_helper
def _compute_squared_norm(vectors: Array, index: int) -> np.float32:
    sums = splat_scalar(np.float32(0))
    for column in range(0, vectors.shape[1], NUM_LANES):
        values = load_columns(vectors, index, column)
        sums = multiply_add(values, values, sums)
    return sum_lanes(sums)


@jit_helper
def _compute_pair_squared_norm(
    vectors: Array, squared_norms: Array, token: int, coef: np.float32
) -> np.float32:
    """Return the squared norm of `coef * vectors[token]`.

    `squared_norms` caches the squared norm of each vector, with -1 for those not yet computed.
    """
    if squared_norms[token] < 0:
        squared_norms[token] = _compute_squared_norm(vectors, token)
    return np.float32(np.float64(coef) * coef * squared_norms[token])


@jit_helper
def _compute_noise_key(seed: int, row: int) -> np.uint32:
    """Return 32 pseudorandom bits for `row` in the step with `seed`, using SplitMix64."""
    bits = np.uint64(seed) * np.uint64(0xD1342543DE82EF95) + np.uint64(row + 1) * np.uint64(
        0x9E3779B97F4A7C15
    )
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.uint32(bits >> np.uint64(32))
