"""Partitioning and sorting of a factored gradient's pairs, so that exactly one thread writes each row.

Rows are assigned to threads by a hash, and each thread radix-sorts the pairs of its rows. The sort is stable,
so a row's pairs are summed in input order, and results are bitwise identical for any thread count. The sorted
pairs depend only on the indices, so several kernels can share them.
"""

import numpy as np
from torch import Tensor

from peerage.ops.cpu.launch import Array, as_array, jit_helper, jit_kernel, partition_range

# A pair is sorted as one int64: its row in the high 32 bits, its token and pair indices in the low 32 bits.
MAX_ROWS = MAX_PAIRS = 2**31

_RADIX_BITS = 11
_PAIR_SORT_COST = 16  # The approximate cost of sorting one pair, in multiply-adds.


def sort_pairs(rows: Tensor, num_rows: int) -> Array:
    """Return the pairs that have a row, packed as int64. The pairs of each row are adjacent."""
    pairs, count = np.empty(rows.numel(), np.int64), np.zeros(1, np.int64)
    _sort_kernel(pairs, count, as_array(rows), num_rows, multiply_adds=rows.numel() * _PAIR_SORT_COST)
    return pairs[: count[0]]


@jit_kernel
def _sort_kernel(
    thread_index: int, num_threads: int, out: Array, count: Array, rows: Array, num_rows: int
) -> None:
    pairs, offset = collect_thread_pairs(thread_index, num_threads, rows)
    buffer, row_bits = np.empty(len(pairs), np.int64), _count_index_bits(num_rows)
    num_passes = -(-row_bits // _RADIX_BITS)
    for pass_index in range(num_passes):
        digit_bits = -(-row_bits // num_passes)
        _run_radix_pass(pairs, buffer, 32 + pass_index * digit_bits, digit_bits)
        pairs, buffer = buffer, pairs
    for index in range(len(pairs)):
        out[offset + index] = pairs[index]
    if thread_index == num_threads - 1:
        count[0] = offset + len(pairs)


@jit_helper
def collect_thread_pairs(thread_index: int, num_threads: int, rows: Array) -> tuple[Array, int]:
    """Return the packed pairs of `thread_index` in input order, and the pair count of all earlier threads."""
    num_tokens, num_pairs = rows.shape
    pair_bits = _count_index_bits(num_pairs)
    # One extra element makes the loop branchless: it always writes, and conditionally increments `count`.
    pairs, count, offset = np.empty(rows.size + 1, np.int64), 0, 0
    for token in range(num_tokens):
        for pair in range(num_pairs):
            row = rows[token, pair]
            owner = _get_owner_thread(row, num_threads)
            pairs[count] = row << 32 | token << pair_bits | pair
            count += (owner == thread_index) & (row >= 0)
            offset += (owner < thread_index) & (row >= 0)
    return pairs[:count], offset


@jit_helper
def get_thread_pairs(
    thread_index: int, num_threads: int, pairs: Array, coefs: Array
) -> tuple[Array, Array, Array]:
    """Unpack an even share of the sorted `pairs`, adjusted so that no row is split between threads."""
    start, stop = partition_range(len(pairs), thread_index, num_threads)
    return unpack_pairs(pairs[_find_row_start(pairs, start) : _find_row_start(pairs, stop)], coefs)


@jit_helper
def unpack_pairs(pairs: Array, coefs: Array) -> tuple[Array, Array, Array]:
    """Return the row, token and coefficient of each packed pair, in new arrays."""
    count, pair_bits = len(pairs), _count_index_bits(coefs.shape[1])
    rows, tokens, pair_coefs = (
        np.empty(count, np.int64),
        np.empty(count, np.int32),
        np.empty(count, np.float32),
    )
    for index in range(count):
        packed = pairs[index]
        token, pair = (packed & 0xFFFFFFFF) >> pair_bits, packed & (1 << pair_bits) - 1
        rows[index], tokens[index], pair_coefs[index] = packed >> 32, token, coefs[token, pair]
    return rows, tokens, pair_coefs


@jit_helper
def _find_row_start(pairs: Array, index: int) -> int:
    """Return the first index from `index` on at which a row's pairs start, or `len(pairs)`."""
    while 0 < index < len(pairs) and pairs[index] >> 32 == pairs[index - 1] >> 32:
        index += 1
    return index


@jit_helper
def find_segment_end(rows: Array, start: int) -> int:
    """Return the end of the segment of equal values in `rows` that begins at `start`."""
    stop = start + 1
    while stop < len(rows) and rows[stop] == rows[start]:
        stop += 1
    return stop


@jit_helper
def _count_index_bits(count: int) -> int:
    num_bits = 0
    while 1 << num_bits < count:
        num_bits += 1
    return num_bits


@jit_helper
def _get_owner_thread(row: int, num_threads: int) -> int:
    # Hashing balances skewed routing. 16 adjacent rows go to the same thread, because their squared norms
    # share a cache line.
    return (((row >> 4) * 0x9E3779B1 & 0xFFFFFFFF) * num_threads) >> 32


@jit_helper
def _run_radix_pass(source: Array, target: Array, shift: int, digit_bits: int) -> None:
    # Unsigned indices avoid Numba's check for negative indices.
    mask, offsets = (1 << digit_bits) - 1, np.zeros((1 << digit_bits) + 1, np.uint32)
    for index in range(len(source)):
        offsets[np.uint32((source[index] >> shift & mask) + 1)] += 1
    for digit in range(mask):
        offsets[digit + 1] += offsets[digit]
    for index in range(len(source)):
        bucket = np.uint32(source[index] >> shift & mask)
        target[offsets[bucket]] = source[index]
        offsets[bucket] += 1
