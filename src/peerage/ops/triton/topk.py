"""The `product_topk` kernels. The first scores and ranks sub-keys in registers, and the second combines them.

A candidate is an integer that orders as a sub-key's score does, with the sub-key's index in its low bits, so
no two candidates of a query and a factor are equal. An int64 candidate holds the whole fp32 score. An int32
candidate drops low bits of the score, and is used only if it is still more precise than the inputs' dtype.

In the output of a tensor core, four threads share the scores of one query. Each of these lanes ranks only
its own scores, so the first kernel needs no communication between threads.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from peerage.ops.triton.launch import IS_INTERPRETED, get_block_size, has_warpgroup_mma, launch_kernel
from peerage.ops.triton.sorting_network import merge_bitonic, sort_sequences

MAX_K = 128  # Above this, the rankings no longer fit in registers.

_NUM_LANES = tl.constexpr(4)
# The candidates of this many tokens are interleaved, so that accesses are coalesced and strides are constant.
_GROUP_SIZE = tl.constexpr(64)
_RUN_BYTES = 128  # The size of the sorted run that a lane keeps in registers for each query.
_INFINITY = tl.constexpr(float("inf"))
_FLOAT32_MIN = tl.constexpr(torch.finfo(torch.float32).min)


def product_topk(
    scores: Tensor, experts: Tensor, queries: Tensor, keys: Tensor, sizes: list[int], k: int, candidates: int
) -> None:
    # Heads that share a key set are treated as additional tokens.
    num_key_sets, _, width = keys.shape
    num_tokens = scores.numel() // (k * num_key_sets)
    input_dtype = torch.promote_types(queries.dtype, keys.dtype)
    index_bits = (max(sizes) - 1).bit_length()
    fits_int32 = 2**index_bits * torch.finfo(torch.float32).eps <= torch.finfo(input_dtype).eps / 2
    candidate_dtype = torch.int32 if fits_int32 else torch.int64

    # A lane has two of every eight sub-keys, and may have all of the top `factor_k`.
    factor_k = min(k, candidates, max(sizes))
    lane_k = min(factor_k, 2 * math.ceil(max(sizes) / 8))
    run_length = get_block_size(lane_k, 4, _RUN_BYTES // candidate_dtype.itemsize)
    num_runs = math.ceil(lane_k / run_length)
    list_length, num_groups = num_runs * run_length, triton.cdiv(num_tokens, _GROUP_SIZE.value)
    ranked = scores.new_empty(
        (num_groups, num_key_sets, len(sizes), list_length, _NUM_LANES.value, _GROUP_SIZE.value),
        dtype=candidate_dtype,
    )
    constants = {"SIZES": tuple(sizes), "LIST_LENGTH": list_length, "NUM_KEY_SETS": num_key_sets}

    # Products of 16-bit floats are exact in fp32. The interpreter cannot multiply bf16.
    use_16bit_dot = input_dtype != torch.float32 and not IS_INTERPRETED
    # With several warps, only a warpgroup MMA keeps each query's scores within one warp.
    num_warps = 4 if num_tokens > 16 and has_warpgroup_mma() else 1
    launch_kernel(
        _rank_sub_keys_kernel,
        len(sizes) * num_key_sets * triton.cdiv(num_tokens, 16 * num_warps),
        ranked,
        queries.contiguous(),
        keys.contiguous(),
        num_tokens,
        # With a constant score mask, LLVM would rewrite the packing into more instructions.
        2**31 - (2**index_bits if fits_int32 else 1),
        **constants,
        NUM_KEYS=sum(sizes),
        MIN_SIZE=min(sizes),
        MAX_SIZE=max(sizes),
        WIDTH=width,
        USE_16BIT_DOT=use_16bit_dot,
        LOG_RUN_LENGTH=run_length.bit_length() - 1,
        BLOCK_QUERIES=16 * num_warps,
        BLOCK_WIDTH=get_block_size(width, 16, 128 if use_16bit_dot else max(8 * num_warps, 16)),
        num_warps=num_warps,
        num_stages=2,
        maxnreg=255,  # By default, ptxas would spill registers to raise occupancy.
    )

    # Up to k=16, each thread has its own query.
    num_slots = get_block_size(k, 2, MAX_K)
    block_queries = min(512 // num_slots, 32)
    launch_kernel(
        _combine_factors_kernel,
        num_key_sets * triton.cdiv(num_tokens, block_queries),
        scores,
        experts,
        ranked,
        num_tokens,
        **constants,
        INDEX_BITS=index_bits if fits_int32 else 32,
        K=k,
        FACTOR_K=factor_k,
        NUM_SLOTS=num_slots,
        BLOCK_QUERIES=block_queries,
        num_warps=1,
    )


@triton.jit
def _pack_candidates(
    scores: tl.tensor, indices: tl.tensor, score_mask: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return the candidates. NaN ranks first, as in `torch.topk`, and no candidate is `DTYPE`'s minimum."""
    magnitudes = (scores.to(tl.int32, bitcast=True) & score_mask).to(DTYPE) << DTYPE.primitive_bitwidth - 32
    return tl.where(scores < 0, -(magnitudes ^ indices), magnitudes ^ indices)


@triton.jit
def _unpack_candidates(candidates: tl.tensor, INDEX_BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores and the indices. Only an empty candidate gets the score -inf."""
    packed = tl.abs(candidates)
    score_bits = packed >> INDEX_BITS << INDEX_BITS
    magnitudes = (
        (score_bits >> packed.dtype.primitive_bitwidth - 32).to(tl.int32).to(tl.float32, bitcast=True)
    )
    scores = _clamp_scores(tl.where(candidates < 0, -magnitudes, magnitudes))
    is_empty = candidates == candidates.dtype.get_int_min_value()
    return tl.where(is_empty, -_INFINITY, scores), (packed ^ score_bits).to(tl.int32)


@triton.jit
def _clamp_scores(scores: tl.tensor) -> tl.tensor:
    """Map NaN to +inf, so that it ranks first, and -inf to just above an empty slot."""
    return tl.where(scores != scores, _INFINITY, tl.maximum(scores, _FLOAT32_MIN))


@triton.jit
def _get_list_pointer(
    ranked: tl.tensor,
    token: tl.tensor,
    key_set: tl.tensor,
    factor: tl.tensor,
    SIZES: tl.constexpr,
    LIST_LENGTH: tl.constexpr,
    NUM_KEY_SETS: tl.constexpr,
) -> tl.tensor:
    """Return a pointer to the best candidate of lane 0. The caller provides `key_set` as int64."""
    index = (token // _GROUP_SIZE * NUM_KEY_SETS + key_set) * len(SIZES) + factor
    return ranked + index * (LIST_LENGTH * _NUM_LANES * _GROUP_SIZE) + token % _GROUP_SIZE


@triton.jit
def _load_candidates(
    queries: tl.tensor,
    keys: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor | None,
    limit: tl.tensor | None,
    score_mask: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_16BIT_DOT: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Score one tile of sub-keys from index `start`, and return `[queries, lanes, RUN_LENGTH]` candidates.

    `queries` holds a pointer to each query. A candidate is empty from index `stop` on, or above `limit`.
    """
    num_queries: tl.constexpr = queries.shape[0]
    empty: tl.constexpr = DTYPE.get_int_min_value()
    offsets = tl.arange(0, _NUM_LANES * RUN_LENGTH)[None, :]
    keys += tl.cast(start, tl.int64) * WIDTH
    scores = tl.zeros((num_queries, _NUM_LANES * RUN_LENGTH), tl.float32)
    for first_column in range(0, WIDTH, BLOCK_WIDTH):
        columns = first_column + tl.arange(0, BLOCK_WIDTH)
        query_tile = tl.load(queries + columns[None, :], columns[None, :] < WIDTH, other=0.0)
        key_mask = columns[:, None] < WIDTH
        if stop is not None:
            key_mask &= offsets < stop - start
        key_tile = tl.load(keys + (offsets * WIDTH + columns[:, None]), key_mask, other=0.0)
        if USE_16BIT_DOT:
            scores = tl.dot(query_tile, key_tile, scores)
        else:  # Three TF32 products reach nearly fp32 precision on the tensor cores.
            scores = tl.dot(
                query_tile.to(tl.float32), key_tile.to(tl.float32), scores, input_precision="tf32x3"
            )
    tile = _pack_candidates(scores, start + offsets, score_mask, DTYPE)
    if stop is not None:
        tile = tl.where(offsets < stop - start, tile, empty)
    # Bits 1 and 2 of a column index select the lane.
    tile = tile.reshape(num_queries, RUN_LENGTH // 2, _NUM_LANES, 2).permute(0, 2, 1, 3)
    tile = tile.reshape(num_queries, _NUM_LANES, RUN_LENGTH)
    if limit is not None:
        tile = tl.where(tile <= limit, tile, empty)
    return tile


@triton.jit(do_not_specialize=["num_tokens", "score_mask"])
def _rank_sub_keys_kernel(
    ranked: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    num_tokens: tl.tensor,
    score_mask: tl.tensor,
    SIZES: tl.constexpr,
    LIST_LENGTH: tl.constexpr,
    NUM_KEY_SETS: tl.constexpr,
    NUM_KEYS: tl.constexpr,
    MIN_SIZE: tl.constexpr,
    MAX_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_16BIT_DOT: tl.constexpr,
    LOG_RUN_LENGTH: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Write each lane's top `LIST_LENGTH` candidates, descending, for one factor and a block of queries."""
    run_length: tl.constexpr = 1 << LOG_RUN_LENGTH
    block_keys: tl.constexpr = _NUM_LANES * run_length
    last_start: tl.constexpr = (MAX_SIZE - 1) // block_keys * block_keys
    dtype: tl.constexpr = ranked.dtype.element_ty

    factor, block = tl.program_id(0) % len(SIZES), tl.program_id(0) // len(SIZES)
    key_set = (block % NUM_KEY_SETS).to(tl.int64)
    first_token = block // NUM_KEY_SETS * BLOCK_QUERIES
    tokens = first_token + tl.arange(0, BLOCK_QUERIES)
    lists = _get_list_pointer(ranked, first_token, key_set, factor, SIZES, LIST_LENGTH, NUM_KEY_SETS)
    lists += tl.arange(0, BLOCK_QUERIES)
    query_indices = tl.minimum(tokens, num_tokens - 1).to(tl.int64) * NUM_KEY_SETS + key_set
    queries += (query_indices * len(SIZES) + factor)[:, None] * WIDTH
    first_key, size = key_set * NUM_KEYS, 0
    for index in tl.static_range(len(SIZES)):
        first_key += tl.where(index < factor, SIZES[index], 0)
        size += tl.where(index == factor, SIZES[index], 0)
    keys += first_key * WIDTH

    # A list that exceeds the registers takes several passes, each below the last candidate of the previous.
    limit = None
    if run_length < LIST_LENGTH:
        limit = tl.full((BLOCK_QUERIES, _NUM_LANES, 1), dtype.get_int_max_value(), dtype)
    for first_rank in range(0, LIST_LENGTH, run_length):
        # The last tile is ranked first. The others need a mask only if a factor ends before it.
        tile = _load_candidates(
            queries,
            keys,
            last_start,
            size,
            limit,
            score_mask,
            dtype,
            WIDTH,
            USE_16BIT_DOT,
            run_length,
            BLOCK_WIDTH,
        )
        best = sort_sequences(tile, LOG_RUN_LENGTH, True)
        for start in range(0, last_start, block_keys):
            tile = _load_candidates(
                queries,
                keys,
                start,
                size if last_start > MIN_SIZE else None,
                limit,
                score_mask,
                dtype,
                WIDTH,
                USE_16BIT_DOT,
                run_length,
                BLOCK_WIDTH,
            )
            # The elementwise maximum of two opposite runs is their top half, in bitonic order.
            best = tl.maximum(best, sort_sequences(tile, LOG_RUN_LENGTH, False))
            best = merge_bitonic(best, LOG_RUN_LENGTH, True)
        if run_length < LIST_LENGTH:
            limit = tl.maximum(tl.min(best, 2, keep_dims=True), dtype.get_int_min_value() + 1) - 1

        entries = (first_rank + tl.arange(0, run_length))[None, :] * _NUM_LANES + tl.arange(0, _NUM_LANES)[
            :, None
        ]
        tl.store(lists[:, None, None] + entries[None, :, :] * _GROUP_SIZE, best)


@triton.jit(do_not_specialize=["num_tokens"])
def _combine_factors_kernel(
    scores: tl.tensor,
    experts: tl.tensor,
    ranked: tl.tensor,
    num_tokens: tl.tensor,
    SIZES: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    LIST_LENGTH: tl.constexpr,
    NUM_KEY_SETS: tl.constexpr,
    K: tl.constexpr,
    FACTOR_K: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    """Write the top `K` sums of the factors' scores.

    A ranking is a pair of `[NUM_SLOTS, BLOCK_QUERIES]` tiles, scores and indices, in descending order. An
    empty slot has score -inf.
    """
    key_set = (tl.program_id(0) % NUM_KEY_SETS).to(tl.int64)
    first_token = tl.program_id(0) // NUM_KEY_SETS * BLOCK_QUERIES
    tokens = first_token + tl.arange(0, BLOCK_QUERIES)[None, :]
    columns = tl.minimum(tokens, num_tokens - 1) - first_token
    slots = tl.broadcast_to(tl.arange(0, NUM_SLOTS)[:, None], (NUM_SLOTS, BLOCK_QUERIES))

    # Factors are merged one at a time: every prefix of a top-k combination is among the top k prefixes.
    for factor in tl.static_range(len(SIZES)):
        lists = _get_list_pointer(ranked, first_token, key_set, factor, SIZES, LIST_LENGTH, NUM_KEY_SETS)
        candidates = _merge_lanes(lists + columns, slots, LIST_LENGTH, FACTOR_K)
        factor_scores, key_indices = _unpack_candidates(candidates, INDEX_BITS)
        if factor == 0:
            best_scores, best_experts = factor_scores, key_indices.to(tl.int64)
        else:
            best_scores, left_slots, right_slots = _select_top_sums(best_scores, factor_scores, slots, K)
            best_experts = tl.gather(best_experts, left_slots, 0) * SIZES[factor]
            best_experts += tl.gather(key_indices, right_slots, 0)

    offsets = (tokens.to(tl.int64) * NUM_KEY_SETS + key_set) * K + slots
    mask = (tokens < num_tokens) & (slots < K)
    tl.store(scores + offsets, tl.where(best_scores == _FLOAT32_MIN, -_INFINITY, best_scores), mask)
    tl.store(experts + offsets, best_experts, mask)


@triton.jit
def _merge_lanes(
    lists: tl.tensor, slots: tl.tensor, LIST_LENGTH: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Return the top `COUNT` candidates of the lanes' sorted lists, descending, followed by empty slots."""
    dtype: tl.constexpr = lists.dtype.element_ty
    empty: tl.constexpr = dtype.get_int_min_value()
    cursors = tl.broadcast_to(tl.arange(0, _NUM_LANES)[:, None], (_NUM_LANES, slots.shape[1]))
    merged = tl.full(slots.shape, empty, dtype)
    for rank in range(COUNT):
        heads = tl.load(lists + cursors * _GROUP_SIZE, cursors < LIST_LENGTH * _NUM_LANES, other=empty)
        best = tl.max(heads, 0, keep_dims=True)
        merged = tl.where(slots == rank, best, merged)
        cursors += tl.where(heads == best, _NUM_LANES, 0)
    return merged


@triton.jit
def _select_top_sums(
    left: tl.tensor, right: tl.tensor, slots: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the top `K` pairwise sums of two rankings' scores, descending, and the slots of their terms.

    This is a k-way merge: `frontier` holds the sum of each `left` entry and the best `right` entry that it
    has not yet been paired with. A pair of slots is stored as `left_slot * stride + right_slot`.
    """
    stride: tl.constexpr = slots.shape[0]
    frontier, frontier_pairs = _add_scores(left, tl.max(right, 0, keep_dims=True)), slots * stride
    sums, pairs = tl.full(slots.shape, -_INFINITY, tl.float32), tl.zeros(slots.shape, tl.int32)
    for rank in range(K):
        best = tl.max(frontier, 0, keep_dims=True)
        pair = tl.min(tl.where(frontier == best, frontier_pairs, stride * stride), 0, keep_dims=True)
        sums, pairs = tl.where(slots == rank, best, sums), tl.where(slots == rank, pair, pairs)
        is_selected = frontier_pairs == pair
        next_sum = _add_scores(
            tl.max(tl.where(is_selected, left, -_INFINITY), 0, keep_dims=True),
            tl.max(tl.where(slots == pair % stride + 1, right, -_INFINITY), 0, keep_dims=True),
        )
        frontier = tl.where(is_selected, next_sum, frontier)
        frontier_pairs += is_selected.to(tl.int32)
    return sums, pairs // stride, pairs % stride


@triton.jit
def _add_scores(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(tl.minimum(a, b) == -_INFINITY, -_INFINITY, _clamp_scores(a + b))
