"""The `product_topk` kernel, fused with sub-key scoring.

A block is `NUM_LANES` queries that use the same key set, one per SIMD lane. Its scores stay in the CPU cache
from the matrix product to the top-k selection, and the keys are read in place, without repacking.
"""

import numpy as np
from torch import Tensor

from peerage.ops.cpu.gather import GROUP_SIZE, compute_group_dots
from peerage.ops.cpu.int16_scoring import (
    quantize_keys,
    quantize_queries,
    rescore_shortlist,
    should_score_in_int16,
)
from peerage.ops.cpu.launch import (
    Array,
    allocate_aligned,
    as_array,
    as_float32_array,
    jit_helper,
    jit_kernel,
    partition_range,
)
from peerage.ops.cpu.ranking import (
    allocate_ranking,
    build_shortlist,
    merge_rankings,
    rank_shortlist,
    replace_nan_with_inf,
)
from peerage.ops.cpu.simd import (
    NUM_LANES,
    accumulate_products,
    convert_to_float,
    load_vector,
    splat_scalar,
    store_vector,
)

MAX_K = 512  # Insertion sort is quadratic in k.
MAX_EXPERTS = 2**31  # Expert indices are int32.

_TILE_KEYS = 6  # Keys scored at once. Their accumulators use 12 of the 16 AVX2 registers.
# With up to this many queries per key set, dot products are faster than a mostly empty block.
_MAX_SMALL_BATCH = 8


def product_topk(
    scores: Tensor, experts: Tensor, queries: Tensor, keys: Tensor, sizes: list[int], k: int, candidates: int
) -> None:
    rank_experts(
        as_array(scores),
        as_array(experts),
        as_float32_array(queries),
        as_float32_array(keys),
        sizes,
        k,
        candidates,
    )


def rank_experts(
    scores: Array, experts: Array, queries: Array, keys: Array, sizes: list[int], k: int, candidates: int
) -> None:
    # Heads that share a key set are treated as additional tokens.
    (num_key_sets, num_keys, width), num_queries, factor_k = keys.shape, scores.size // k, min(k, candidates)
    _product_topk_kernel(
        scores.reshape(-1, num_key_sets, k),
        experts.reshape(-1, num_key_sets, k),
        queries.reshape(num_queries * len(sizes), width),
        keys.reshape(num_key_sets * num_keys, width),
        np.array(sizes),
        factor_k,
        should_score_in_int16(num_queries // num_key_sets, min(sizes), width, factor_k),
        multiply_adds=num_queries * num_keys * width,
    )


@jit_kernel
def _product_topk_kernel(
    thread_index: int,
    num_threads: int,
    scores: Array,
    experts: Array,
    queries: Array,
    keys: Array,
    sizes: Array,
    factor_k: int,
    allow_int16: bool,
) -> None:
    num_tokens, num_heads, k = scores.shape
    num_factors, num_keys, max_size = len(sizes), sizes.sum(), sizes.max()
    query_panel, sub_scores = (
        allocate_aligned(keys.shape[1], NUM_LANES),
        allocate_aligned(max_size + max(_TILE_KEYS, GROUP_SIZE), NUM_LANES),
    )
    best, factor_best, merged = allocate_ranking(k), allocate_ranking(k), allocate_ranking(k)
    shortlist, hits = allocate_ranking(max_size + GROUP_SIZE), np.empty(max_size + 1 + NUM_LANES, np.int64)
    lane_heads, lane_tokens, lane_queries, lane_keys = np.empty((4, NUM_LANES), np.int64)
    margins, packed_width = np.zeros((1, NUM_LANES), np.float32), -(-keys.shape[1] // 2)
    int16_keys, int16_queries = (
        np.empty((num_keys * allow_int16, packed_width), np.int32),
        np.empty((NUM_LANES, packed_width), np.int32),
    )
    quantized_head, use_int16 = -1, False

    # Queries are ordered by head, so that a head's keys stay in a thread's cache. In a small batch, the work
    # is partitioned by query instead of by block, and a block can span heads.
    is_small_batch, blocks_per_head = num_tokens <= _MAX_SMALL_BATCH, -(-num_tokens // NUM_LANES)
    work_index, work_stop = partition_range(
        num_heads * (num_tokens if is_small_batch else blocks_per_head), thread_index, num_threads
    )
    while work_index < work_stop:
        if is_small_batch:
            first_query, num_active_lanes = work_index, min(NUM_LANES, work_stop - work_index)
        else:
            head, token = work_index // blocks_per_head, work_index % blocks_per_head * NUM_LANES
            first_query, num_active_lanes = head * num_tokens + token, min(NUM_LANES, num_tokens - token)
        work_index += num_active_lanes if is_small_batch else 1
        for lane in range(num_active_lanes):
            lane_heads[lane], lane_tokens[lane] = divmod(first_query + lane, num_tokens)
        if allow_int16 and lane_heads[0] != quantized_head:
            quantized_head, margins[:] = lane_heads[0], 0
            use_int16 = quantize_keys(int16_keys, keys[quantized_head * num_keys :][:num_keys])

        first_key = num_ranked = 0
        for factor in range(num_factors):
            size = sizes[factor]
            for lane in range(num_active_lanes):
                lane_queries[lane] = (lane_tokens[lane] * num_heads + lane_heads[lane]) * num_factors + factor
                lane_keys[lane] = lane_heads[lane] * num_keys + first_key
            query_indices = lane_queries[:num_active_lanes]
            if is_small_batch:
                _score_small_batch(sub_scores, queries, query_indices, keys, lane_keys, size)
            elif use_int16:
                quantize_queries(int16_queries, margins, queries, query_indices)
                int16_panel = query_panel.view(np.int32)[:packed_width]
                _pack_queries(int16_panel, int16_queries, np.arange(num_active_lanes))
                _score_block(sub_scores, int16_panel, int16_keys, first_key, size)
            else:
                _pack_queries(query_panel, queries, query_indices)
                _score_block(sub_scores, query_panel, keys, lane_keys[0], size)
            first_key += size

            counts = build_shortlist(
                sub_scores, size, min(factor_k, size), margins, shortlist, hits, factor_best[0]
            )
            if use_int16:
                rescore_shortlist(shortlist, counts, queries, query_indices, keys, lane_keys[0])
            rank_shortlist(shortlist, counts, min(factor_k, size), factor_best)
            if factor == 0:
                best, factor_best, num_ranked = factor_best, best, min(factor_k, size)
            else:
                num_ranked = merge_rankings(
                    best, num_ranked, factor_best, min(factor_k, size), size, k, merged
                )
                best, merged = merged, best

        for lane in range(num_active_lanes):
            for rank in range(k):
                score = best[0][rank, lane]
                scores[lane_tokens[lane], lane_heads[lane], rank] = np.nan if score == np.inf else score
                experts[lane_tokens[lane], lane_heads[lane], rank] = best[1][rank, lane]


@jit_helper
def _pack_queries(query_panel: Array, queries: Array, query_indices: Array) -> None:
    """Copy one query to each lane. Unused lanes repeat the last query, which adds no top-k work."""
    for lane in range(NUM_LANES):
        query = query_indices[min(lane, len(query_indices) - 1)]
        for column in range(len(query_panel)):
            query_panel[column, lane] = queries[query, column]


@jit_helper
def _score_block(out: Array, query_panel: Array, keys: Array, first_key: int, num_keys: int) -> None:
    last_key = first_key + num_keys - 1
    for start in range(0, num_keys, _TILE_KEYS):
        key0 = first_key + start
        key1, key2, key3 = min(key0 + 1, last_key), min(key0 + 2, last_key), min(key0 + 3, last_key)
        key4, key5 = min(key0 + 4, last_key), min(key0 + 5, last_key)
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat_scalar(query_panel.dtype.type(0))
        for column in range(len(query_panel)):
            queries = load_vector(query_panel, column)
            sum0 = accumulate_products(splat_scalar(keys[key0, column]), queries, sum0)
            sum1 = accumulate_products(splat_scalar(keys[key1, column]), queries, sum1)
            sum2 = accumulate_products(splat_scalar(keys[key2, column]), queries, sum2)
            sum3 = accumulate_products(splat_scalar(keys[key3, column]), queries, sum3)
            sum4 = accumulate_products(splat_scalar(keys[key4, column]), queries, sum4)
            sum5 = accumulate_products(splat_scalar(keys[key5, column]), queries, sum5)
        store_vector(out, start, replace_nan_with_inf(convert_to_float(sum0)))
        store_vector(out, start + 1, replace_nan_with_inf(convert_to_float(sum1)))
        store_vector(out, start + 2, replace_nan_with_inf(convert_to_float(sum2)))
        store_vector(out, start + 3, replace_nan_with_inf(convert_to_float(sum3)))
        store_vector(out, start + 4, replace_nan_with_inf(convert_to_float(sum4)))
        store_vector(out, start + 5, replace_nan_with_inf(convert_to_float(sum5)))


@jit_helper
def _score_small_batch(
    out: Array, queries: Array, query_indices: Array, keys: Array, first_keys: Array, num_keys: int
) -> None:
    # Reading four long segments of keys in parallel has higher memory throughput than reading one segment
    # four keys at a time.
    segment_length = -(-num_keys // GROUP_SIZE)
    for row in range(GROUP_SIZE * segment_length):
        # NaN keeps unused lanes below the shortlist threshold.
        store_vector(out, row, splat_scalar(np.float32(np.nan)))
    for offset in range(segment_length):
        for lane in range(len(query_indices)):
            key, last_key = first_keys[lane] + offset, first_keys[lane] + num_keys - 1
            group = (
                key,
                min(key + segment_length, last_key),
                min(key + 2 * segment_length, last_key),
                min(key + 3 * segment_length, last_key),
            )
            upcoming_group = group[0] + 1, group[1] + 1, group[2] + 1, group[3] + 1
            dots = compute_group_dots(keys, group, upcoming_group, queries, query_indices[lane])
            for segment in range(GROUP_SIZE):
                out[offset + segment * segment_length, lane] = (
                    dots[segment] if dots[segment] < np.inf else np.inf
                )
