"""Bitonic sorting networks over the last dimension of a `[queries, lanes, length]` integer tile.

`length` is a power of two. The networks only reshape, split and join, so if each thread holds whole
sequences in its registers, a compare-exchange of int32 is two instructions, without data movement.
"""

import triton
import triton.language as tl


@triton.jit
def merge_bitonic(values: tl.tensor, LOG_LENGTH: tl.constexpr, DESCENDING: tl.constexpr) -> tl.tensor:
    """Sort each bitonic run of `2**LOG_LENGTH` consecutive values."""
    queries: tl.constexpr = values.shape[0]
    lanes: tl.constexpr = values.shape[1]
    length: tl.constexpr = values.shape[2]
    # Each stage compares along the top bit of the index in a run, and rotates that bit to the bottom.
    for _ in tl.static_range(LOG_LENGTH):
        halves = values.reshape(queries, lanes, length >> LOG_LENGTH, 2, 1 << LOG_LENGTH - 1)
        first, second = halves.permute(0, 1, 2, 4, 3).split()
        high = tl.maximum(first, second)
        # An int64 minimum would repeat the two comparison instructions of the maximum.
        low = first ^ second ^ high if values.dtype.is_int64() else tl.minimum(first, second)
        values = (tl.join(high, low) if DESCENDING else tl.join(low, high)).reshape(queries, lanes, length)
    return values


@triton.jit
def sort_sequences(values: tl.tensor, LOG_LENGTH: tl.constexpr, DESCENDING: tl.constexpr) -> tl.tensor:
    """Sort each sequence. `LOG_LENGTH` is the base-2 logarithm of `length`."""
    queries: tl.constexpr = values.shape[0]
    lanes: tl.constexpr = values.shape[1]
    length: tl.constexpr = values.shape[2]
    # Sorting adjacent runs in opposite directions makes a bitonic run of twice their length.
    for level in tl.static_range(1, LOG_LENGTH):
        runs = values.reshape(queries, lanes, length >> level + 1, 2, 1 << level)
        even, odd = runs.permute(0, 1, 2, 4, 3).reshape(queries, lanes, length // 2, 2).split()
        runs = tl.join(merge_bitonic(even, level, True), merge_bitonic(odd, level, False))
        runs = runs.reshape(queries, lanes, length >> level + 1, 1 << level, 2)
        values = runs.permute(0, 1, 2, 4, 3).reshape(queries, lanes, length)
    return merge_bitonic(values, LOG_LENGTH, DESCENDING)
