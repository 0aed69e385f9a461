"""Sub-key scoring in int16, which x86 multiplies twice as fast as fp32.

Each query is scaled to norm `_SCALED_NORM`, and each key set so that its largest norm is `_SCALED_NORM`, so
no dot product overflows int32. The quantization error of a score is then bounded. Every key within twice that
bound of the k-th best score is rescored in fp32, which keeps retrieval exact.
"""

import numpy as np

from peerage.ops.cpu.gather import GROUP_SIZE, compute_group_dots
from peerage.ops.cpu.launch import Array, jit_helper
from peerage.ops.cpu.ranking import Ranking
from peerage.ops.cpu.simd import CPU_FEATURES, NUM_LANES

_SCALED_NORM = 32_000
_MIN_QUERIES = 128  # Per key set. With fewer, quantizing the keys costs more than it saves.
_MAX_WIDTH = 4096  # The margin grows with the width, and so does the number of keys within it.


def should_score_in_int16(num_queries: int, num_keys: int, width: int, k: int) -> bool:
    """Return whether halving the cost of scoring `num_keys` keys outweighs rescoring about `k` of them."""
    is_large_enough = num_queries >= _MIN_QUERIES and num_keys * width >= 16 * k * (width + 64)
    return is_large_enough and width <= _MAX_WIDTH and "+avx2" in CPU_FEATURES


@jit_helper
def quantize_keys(out: Array, keys: Array) -> bool:
    """Quantize `keys` into `out`, two int16 columns per int32. Return False if a key is not finite."""
    max_norm = 0.0
    for key in range(len(keys)):
        norm = _compute_norm(keys[key])
        if not norm < np.inf:
            return False
        max_norm = max(max_norm, norm)
    for key in range(len(keys)):
        _quantize_vector(out[key], keys[key], max_norm)
    return True


@jit_helper
def quantize_queries(out: Array, margins: Array, queries: Array, query_indices: Array) -> None:
    """Quantize `queries[query_indices]` into `out`.

    Set `margins` to the most by which the int16 score of a true top-k key can be below the k-th best one.
    """
    for lane in range(len(query_indices)):
        query = queries[query_indices[lane]]
        norm = _compute_norm(query)
        _quantize_vector(out[lane], query, norm)
        # Query and key each have a rounding error of up to 0.5 per column, and the margin is twice their sum.
        # The remainder of the factor 2.5 covers fp32 rounding error.
        margins[0, lane] = 2.5 * _SCALED_NORM * np.sqrt(len(query)) if 0 < norm < np.inf else 0
    margins[0, len(query_indices) :] = margins[0, len(query_indices) - 1]


@jit_helper
def rescore_shortlist(
    shortlist: Ranking, counts: Array, queries: Array, query_indices: Array, keys: Array, first_key: int
) -> None:
    """Replace the int16 scores in each lane of `shortlist` with fp32 scores."""
    scores, indices = shortlist
    for lane in range(len(query_indices)):
        last_slot = counts[lane] - 1
        for slot in range(0, last_slot + 1, GROUP_SIZE):
            group = (
                first_key + indices[slot, lane],
                first_key + indices[min(slot + 1, last_slot), lane],
                first_key + indices[min(slot + 2, last_slot), lane],
                first_key + indices[min(slot + 3, last_slot), lane],
            )
            dots = compute_group_dots(keys, group, None, queries, query_indices[lane])
            for offset in range(GROUP_SIZE):
                scores[slot + offset, lane] = dots[offset] if dots[offset] < np.inf else np.inf
    counts[len(query_indices) : NUM_LANES] = 0


@jit_helper
def _compute_norm(vector: Array) -> float:
    squared_norm = 0.0  # In fp64, the squares of fp32 values neither overflow nor underflow.
    for column in range(len(vector)):
        squared_norm += np.float64(vector[column]) * vector[column]
    return np.sqrt(squared_norm)


@jit_helper
def _quantize_vector(out: Array, vector: Array, norm: float) -> None:
    out_int16 = out.view(np.int16)
    if not 0 < norm < np.inf:
        out_int16[:] = 0
        return
    scale = _SCALED_NORM / norm
    out_int16[-1] = 0
    for column in range(len(vector)):
        out_int16[column] = np.int32(np.rint(vector[column] * scale))
