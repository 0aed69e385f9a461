"""The fused forward pass of a router or a whole PEER layer, for a few tokens, entirely on NumPy arrays.

At this size, the overhead of a PyTorch call exceeds its arithmetic. This module reuses the ops' kernels, and
reimplements only the norm, the gates and the activation. It returns None for tensors that the kernels do not
support.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from peerage.ops.cpu.gather import gather_dot_kernel, gather_sum_kernel
from peerage.ops.cpu.launch import Array, as_array, as_float32_array, jit_serial
from peerage.ops.cpu.topk import MAX_EXPERTS, MAX_K, rank_experts
from peerage.ops.fused import ExpertWeights, RouterWeights
from peerage.ops.matmul import MAX_MATVEC_TOKENS, linear
from peerage.ops.packing import PACKINGS
from peerage.ops.precision import cast

_FLOAT_DTYPES = torch.float32, torch.bfloat16


def run_fused(
    x: Tensor, router: RouterWeights, experts: ExpertWeights | None
) -> tuple[Tensor, Tensor, Tensor] | Tensor | None:
    """Implement `peerage.ops.fused.run_fused`."""
    if not _supports_router(x, router):
        return None
    if experts is not None:
        return _run_peer(x, router, experts)
    rows, scores, gates = (
        torch.from_numpy(array.reshape(*x.shape[:-1], -1))
        for array in _route_tokens(as_float32_array(x).reshape(-1, x.shape[-1]), router)
    )
    return rows, cast(scores, x.dtype), cast(gates, x.dtype)


def _run_peer(x: Tensor, router: RouterWeights, experts: ExpertWeights) -> Tensor | None:
    norm_weight, down, up, use_gelu, prefetch_rows = experts
    dim, dtype = x.shape[-1], x.dtype
    num_rows = math.prod(router.sizes) + (router.heads - 1) * router.rows_per_head
    if not (_supports_table(down, num_rows, dim) and _supports_table(up, num_rows, dim)):
        return None
    vectors = as_float32_array(x).reshape(-1, dim)
    if norm_weight is not None:
        if norm_weight.shape != (dim,):
            return None
        vectors = _round_to_dtype(_apply_rms_norm(vectors, as_float32_array(norm_weight)), dtype)
    rows, _, gates = _route_tokens(vectors, router)
    if prefetch_rows is not None:
        prefetch_rows(torch.from_numpy(rows))

    hidden, y = np.empty_like(gates), x.new_empty(*x.shape, dtype=torch.float32)
    gather_dot_kernel(hidden, as_array(down), rows, vectors, multiply_adds=rows.size * dim)
    _apply_gated_activation_(hidden, gates, use_gelu)
    # This kernel is partitioned by token, so the first token's work does not count toward using more threads.
    gather_sum_kernel(
        as_array(y).reshape(-1, dim), as_array(up), rows, hidden, multiply_adds=rows[1:].size * dim
    )
    return cast(y, dtype)


def _supports_router(x: Tensor, router: RouterWeights) -> bool:
    query, keys, sizes, heads, k = router[:5]
    num_key_sets, num_keys, width = keys.shape
    return (
        x.dtype in _FLOAT_DTYPES
        and (query.dtype, keys.dtype) == (x.dtype, torch.float32)
        and query.shape == (heads * len(sizes) * width, *x.shape[-1:])
        and num_key_sets in (1, heads)
        and num_keys == sum(sizes)
        and math.prod(sizes) <= MAX_EXPERTS
        and 0 < k <= min(MAX_K, math.prod([min(size, router.candidates) for size in sizes]))
    )


def _route_tokens(vectors: Array, router: RouterWeights) -> tuple[Array, Array, Array]:
    query, keys, sizes, heads, k, candidates, score_scale, use_softmax, rows_per_head = router
    shape = len(vectors), heads * k
    scores, rows = np.empty(shape, np.float32), np.empty(shape, np.int64)
    rank_experts(scores, rows, _project_queries(vectors, query), as_array(keys), sizes, k, candidates)
    if rows_per_head:
        rows += np.arange(heads * k) // k * rows_per_head
    return rows, scores, _compute_gates(scores, k, score_scale, use_softmax)


def _supports_table(table: Tensor, num_rows: int, dim: int) -> bool:
    dtype = table.dtype
    if dtype in PACKINGS:
        dim = PACKINGS[dtype].get_row_bytes(dim)
    elif dtype not in _FLOAT_DTYPES:
        return False
    return table.shape == (num_rows, dim) and table.is_contiguous()


def _project_queries(vectors: Array, weight: Tensor) -> Array:
    if len(vectors) > MAX_MATVEC_TOKENS:
        return as_float32_array(linear(cast(torch.from_numpy(vectors), weight.dtype), weight))
    matrix = as_array(weight)
    out = np.empty((len(vectors), len(matrix)), np.float32)
    gather_dot_kernel(
        out, matrix, _get_all_row_indices(*out.shape), vectors, multiply_adds=len(vectors) * matrix.size
    )
    return _round_to_dtype(out, weight.dtype)


def _round_to_dtype(values: Array, dtype: torch.dtype) -> Array:
    """Round `values` to `dtype`, as the unfused path does, so that both paths select the same experts."""
    return values if dtype == torch.float32 else as_float32_array(torch.from_numpy(values).to(dtype))


@functools.lru_cache(16)
def _get_all_row_indices(num_tokens: int, num_rows: int) -> Array:
    return np.tile(np.arange(num_rows), (num_tokens, 1))


@jit_serial
def _apply_rms_norm(vectors: Array, norm_weight: Array) -> Array:
    out, dim = np.empty_like(vectors), len(norm_weight)
    for token in range(len(vectors)):
        squared_norm = np.float32(0)
        for column in range(dim):
            squared_norm += vectors[token, column] ** 2
        norm = math.sqrt(squared_norm)
        scale = np.float32(math.sqrt(dim) / (1e-12 if norm < 1e-12 else norm) if norm else 0)
        for column in range(dim):
            out[token, column] = vectors[token, column] * scale * norm_weight[column]
    return out


@jit_serial
def _compute_gates(scores: Array, k: int, scale: float, use_softmax: bool) -> Array:
    """Scale `scores` in place and return their gates. Each head's `k` scores are in descending order."""
    gates = np.empty_like(scores)
    for token in range(len(scores)):
        for head_start in range(0, scores.shape[1], k):
            gate_sum = np.float32(0)
            for pair in range(head_start, head_start + k):
                score = scores[token, pair] = scores[token, pair] * np.float32(scale)
                gates[token, pair] = (
                    math.exp(score - scores[token, head_start]) if use_softmax else 0 if score < 0 else score
                )
                gate_sum += gates[token, pair]
            for pair in range(head_start, head_start + k * use_softmax):
                gates[token, pair] /= gate_sum
    return gates


@jit_serial
def _apply_gated_activation_(hidden: Array, gates: Array, use_gelu: bool) -> None:
    for token in range(len(hidden)):
        for pair in range(hidden.shape[1]):
            pre_activation = hidden[token, pair]
            activation = (
                pre_activation * (1 + math.erf(pre_activation * np.float32(0.5**0.5))) / 2
                if use_gelu
                else 1 + pre_activation / 4
            )
            hidden[token, pair] = gates[token, pair] * activation
