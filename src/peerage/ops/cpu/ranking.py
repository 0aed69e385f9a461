"""Top-k selection for `NUM_LANES` queries at once.

Arrays are `[n, NUM_LANES]`, with one column per query, so that compare-and-swap is branchless. A `Ranking` is
a pair of them: scores in descending order, and their indices. Among equal scores, the earliest ranks first.
"""

import numpy as np

from peerage.ops.cpu.launch import Array, allocate_aligned, jit_helper
from peerage.ops.cpu.simd import (
    NUM_LANES,
    compare_greater_equal,
    count_trailing_zeros,
    load_vector,
    multiply_add,
    select_if_greater,
    splat_scalar,
    store_vector,
)

type Ranking = tuple[Array, Array]

_INFINITY = np.float32(np.inf)


@jit_helper
def allocate_ranking(length: int) -> Ranking:
    return allocate_aligned(length, NUM_LANES), allocate_aligned(length, NUM_LANES).view(np.int32)


@jit_helper
def replace_nan_with_inf(scores: Array) -> Array:
    """Replace NaN with +inf, so that it ranks first, as in `torch.topk`, and is visible in the result."""
    return select_if_greater(splat_scalar(_INFINITY), scores, scores, splat_scalar(_INFINITY))


@jit_helper
def build_shortlist(
    scores: Array, num_scores: int, k: int, margins: Array, shortlist: Ranking, hits: Array, maxima: Array
) -> Array:
    """Fill `shortlist` with the top `k` scores, those within `margins` of them, and a few more.

    The input is `scores[:num_scores]`, and the stored indices refer to its rows. Return the number of entries
    in each lane. `hits` and `maxima` are scratch buffers.
    """
    threshold = multiply_add(
        load_vector(margins, 0),
        splat_scalar(np.float32(-1)),
        _compute_threshold(scores, num_scores, k, maxima),
    )
    store_vector(maxima, 0, threshold)

    # List the rows in which any lane reaches the threshold. They are rare and unpredictable, so the loop is
    # branchless.
    num_hits = 0
    for row in range(num_scores):
        lane_mask = compare_greater_equal(load_vector(scores, row), threshold)
        hits[num_hits] = row << NUM_LANES | lane_mask
        num_hits += lane_mask != 0

    shortlist_scores, indices = shortlist
    counts = hits[-NUM_LANES:]
    counts[:] = 0
    for hit in range(num_hits):
        row, lane_mask = hits[hit] >> NUM_LANES, hits[hit] & (1 << NUM_LANES) - 1
        while lane_mask:
            lane = count_trailing_zeros(lane_mask)
            lane_mask &= lane_mask - 1
            slot = counts[lane]
            shortlist_scores[slot, lane], indices[slot, lane] = scores[row, lane], row
            # After k entries, a score equal to the threshold cannot be in the top k. Dropping it keeps an
            # all-zero query fast.
            counts[lane] += (slot < k) | (scores[row, lane] > maxima[0, lane])
    return counts


@jit_helper
def rank_shortlist(shortlist: Ranking, counts: Array, k: int, best: Ranking) -> None:
    """Write the top `k` entries of each lane of `shortlist` to `best`, in descending order."""
    shortlist_scores, indices = shortlist
    max_count = counts.max()
    for lane in range(NUM_LANES):
        for slot in range(counts[lane], max_count):
            shortlist_scores[slot, lane] = -_INFINITY
    for slot in range(max_count):
        _insert_entry(best, 0, slot, k, load_vector(shortlist_scores, slot), load_vector(indices, slot))


@jit_helper
def merge_rankings(
    left: Ranking, num_left: int, right: Ranking, num_right: int, right_size: int, k: int, out: Ranking
) -> int:
    """Write the top `k` pairwise sums of `left` and `right` to `out`, and return their count.

    The index of a sum is `left_index * right_size + right_index`.
    """
    ones, index_stride = splat_scalar(np.float32(1)), splat_scalar(np.int32(right_size))
    num_inserted = 0
    for i in range(num_left):
        # At least (i + 1)(j + 1) - 1 sums rank above left[i] + right[j], which excludes most pairs.
        for j in range(min(num_right, k // (i + 1))):
            score = replace_nan_with_inf(
                multiply_add(load_vector(left[0], i), ones, load_vector(right[0], j))
            )
            index = multiply_add(load_vector(left[1], i), index_stride, load_vector(right[1], j))
            _insert_entry(out, (i + 1) * (j + 1) - 1, num_inserted, k, score, index)
            num_inserted += 1
    return min(num_inserted, k)


@jit_helper
def _compute_threshold(scores: Array, num_scores: int, k: int, maxima: Array) -> Array:
    """Return a close lower bound on the k-th best score: the k-th best of the maxima of `3 * k` groups."""
    num_groups = min(num_scores, 3 * k)
    for rank in range(k):
        store_vector(maxima, rank, splat_scalar(-_INFINITY))
    for group in range(num_groups):
        value = load_vector(scores, group)
        for row in range(group + num_groups, num_scores, num_groups):
            score = load_vector(scores, row)
            value = select_if_greater(score, value, score, value)
        for rank in range(min(group + 1, k)):
            current = load_vector(maxima, rank)
            store_vector(maxima, rank, select_if_greater(value, current, value, current))
            value = select_if_greater(current, value, value, current)
    return load_vector(maxima, k - 1)


@jit_helper
def _insert_entry(
    ranking: Ranking, min_rank: int, num_inserted: int, k: int, score: Array, index: Array
) -> None:
    """Insert an entry into a top-`k` ranking after `num_inserted` others, at rank `min_rank` or later."""
    scores, indices = ranking
    # The entry that is carried to the next rank: the new one, or the one that was displaced.
    carried, carried_index = score, index
    for rank in range(min_rank, min(num_inserted, k)):
        current, current_index = load_vector(scores, rank), load_vector(indices, rank)
        store_vector(scores, rank, select_if_greater(score, current, carried, current))
        store_vector(indices, rank, select_if_greater(score, current, carried_index, current_index))
        carried = select_if_greater(score, current, current, score)
        carried_index = select_if_greater(score, current, current_index, index)
    if num_inserted < k:
        store_vector(scores, num_inserted, carried)
        store_vector(indices, num_inserted, carried_index)
