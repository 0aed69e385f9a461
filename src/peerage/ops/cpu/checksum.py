"""A checksum that detects in-place changes to a tensor and runs at memory bandwidth."""

import numpy as np
from torch import Tensor

from peerage.ops.cpu.launch import Array, as_array, jit_kernel, partition_range

_BLOCK_WORDS = 1 << 14  # The number of 32-bit words per block sum.


def compute_checksum(tensor: Tensor) -> bytes:
    """Return a checksum that, with very high probability, changes if any value of `tensor` changes."""
    data = as_array(tensor).reshape(-1).view(np.uint8)
    aligned_bytes = len(data) // 4 * 4
    block_sums = np.empty(aligned_bytes // (4 * _BLOCK_WORDS) + 1, np.uint64)
    _checksum_kernel(block_sums, data[:aligned_bytes].view(np.uint32), multiply_adds=aligned_bytes // 16)
    return block_sums.tobytes() + data[aligned_bytes:].tobytes()


@jit_kernel
def _checksum_kernel(thread_index: int, num_threads: int, block_sums: Array, words: Array) -> None:
    start, stop = partition_range(len(block_sums), thread_index, num_threads)
    for block in range(start, stop):
        block_words, weighted_sum = words[block * _BLOCK_WORDS : (block + 1) * _BLOCK_WORDS], np.uint64(0)
        for index in range(len(block_words)):  # Weighting by index also detects permuted values.
            weighted_sum += np.uint64(block_words[index]) * np.uint64(np.uint32(index + 1))
        block_sums[block] = weighted_sum
