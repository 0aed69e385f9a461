"""The contract of each op: its schema, its specification and its argument checks.

The body of a contract validates the arguments and allocates the outputs, so it is also the op's fake
implementation under `torch.compile`. A backend is a module with a function of the same name for each op,
which receives the outputs as its first arguments and writes to them.

A pair is one (token, row) entry of `rows`. In every op, row index -1 is padding and is skipped, and sums
are accumulated in `get_accumulation_dtype`.
"""

import math

import torch
from torch import Tensor

from peerage.ops.packing import PACKINGS, align_width, get_table_width
from peerage.ops.precision import get_accumulation_dtype
from peerage.ops.registry import register_op


@register_op()
def product_topk(
    queries: Tensor, keys: Tensor, sizes: list[int], k: int, candidates: int
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest sums of one sub-key score per factor, descending, and their expert indices.

    `queries` is `[tokens, heads, factors, width]`. `keys` is `[heads or 1, sum(sizes), width]`: the
    factors' sub-keys, concatenated. An expert index is a mixed-radix number whose digits are its sub-key
    indices, with the first factor most significant. Only the top `candidates` sub-keys of each factor are
    combined, which is exact if `candidates >= k`.

    Scores are at least as precise as the inputs' dtype, and the ranking is exact at that precision.

    Both outputs are `[tokens, heads, k]`. A non-finite query gets non-finite scores and valid indices.
    """
    _check_float("queries", queries, queries.device)
    _check_float("keys", keys, queries.device)
    if queries.dim() != 4 or queries.shape[2] != len(sizes) or not sizes or min(sizes) < 1:
        raise ValueError(
            f"queries has shape {list(queries.shape)}, expected [tokens, heads, factors, width] for {sizes=}"
        )
    token_count, heads, _, width = queries.shape
    if keys.shape[1:] != (sum(sizes), width) or keys.shape[0] not in (1, heads):
        raise ValueError(f"keys has shape {list(keys.shape)}, expected [{heads} or 1, {sum(sizes)}, {width}]")
    max_k = math.prod(min(size, max(candidates, 0)) for size in sizes)
    if not 1 <= k <= max_k:
        raise ValueError(f"{k=} must be from 1 to {max_k}, given {sizes=} and {candidates=}")
    scores = queries.new_empty(token_count, heads, k, dtype=get_accumulation_dtype(queries.dtype, keys.dtype))
    return scores, torch.empty_like(scores, dtype=torch.int64)


@register_op()
def hash_ngrams(
    windows: Tensor, orders: list[int], initial_values: list[int], multipliers: list[int], num_rows: int
) -> Tensor:
    """Return one row index for each head of each token, `[..., heads]`. `NgramRouter` defines the hash.

    `windows` is `[max(orders), ...]`: the tokens' IDs, then their predecessors' IDs, and so on. The three
    lists have one entry per head.
    """
    _check_int64("windows", windows, windows.device)
    if not orders or not len(orders) == len(initial_values) == len(multipliers):
        raise ValueError(
            f"{orders=}, {initial_values=} and {multipliers=} must have the same positive length"
        )
    if min(orders) < 1 or num_rows < 1:
        raise ValueError(f"{orders=} and {num_rows=} must be at least 1")
    if windows.dim() < 2 or windows.shape[0] != max(orders):
        raise ValueError(f"windows has shape {list(windows.shape)}, expected [{max(orders)}, ..., tokens]")
    return windows.new_empty((*windows.shape[1:], len(orders)))


@register_op(get_rows=lambda table, rows, *_: (rows, table.shape[0]))
def gather_dot(table: Tensor, rows: Tensor, vectors: Tensor, tag: Tensor | None) -> Tensor:
    """Compute `out[t, j] = table[rows[t, j]] · vectors[t]`, in the dtype of `vectors`.

    The table's gradient is factored if `tag` comes from `get_factored_tag`, and dense if it is None.
    `t` ranges over any number of leading dimensions. `table` may be packed (see `packing`).
    """
    _check_gather(table, rows, "vectors", vectors)
    _check_shape("vectors", vectors, *rows.shape[:-1], get_table_width(table))
    return vectors.new_empty(rows.shape)


@register_op(get_rows=lambda table, rows, *_: (rows, table.shape[0]))
def gather_sum(table: Tensor, rows: Tensor, coefs: Tensor, tag: Tensor | None) -> Tensor:
    """Compute `out[t] = Σ_j coefs[t, j] · table[rows[t, j]]`, in the dtype of `coefs`.

    `tag`, `t` and packed tables are as in `gather_dot`.
    """
    _check_gather(table, rows, "coefs", coefs)
    _check_shape("coefs", coefs, *rows.shape)
    return coefs.new_empty((*rows.shape[:-1], get_table_width(table)))


# The remaining ops take a gradient as factors: row `r` of it is `Σ coefs[t, j] · vectors[t]` over the
# pairs with `rows[t, j] == r`.


@register_op(get_rows=lambda rows, coefs, vectors, num_rows: (rows, num_rows))
def row_sum(rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> Tensor:
    """Return the dense gradient, `[num_rows, width]`, in `get_accumulation_dtype`."""
    _check_factors(rows, coefs, vectors)
    return vectors.new_zeros(
        num_rows, vectors.shape[1], dtype=get_accumulation_dtype(coefs.dtype, vectors.dtype)
    )


@register_op(get_rows=lambda rows, coefs, vectors, num_rows: (rows, num_rows))
def row_squares(rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> Tensor:
    """Return the squared L2 norm of each row of the gradient, `[num_rows]`, in `get_accumulation_dtype`."""
    _check_factors(rows, coefs, vectors)
    return vectors.new_zeros(num_rows, dtype=get_accumulation_dtype(coefs.dtype, vectors.dtype))


@register_op(
    get_rows=lambda table, moments, rows, *_: (rows, table.shape[0]), mutates_args=("table", "moments")
)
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
    """Apply one optimizer step to each row whose gradient `g` is nonzero. Other rows are bitwise unchanged.

    With `(c, s) = moments[row]`: `c ← βc + (1 − β)`, `s ← βs + (1 − β)·mean(g²)`, and
    `w ← (1 − lr·weight_decay)·w − lr·g / (√(s/c) + eps)`.
    `β = 1` selects Adagrad: `c ← 1`, `s ← s + mean(g²)`.
    A 16-bit table is written with stochastic rounding, seeded by `seed`. If `table` is a column shard,
    `mean_squares` (`[num_rows]`) provides `mean(g²)` over the full rows.

    `lr_scale` multiplies `lr`, and `seed_offset` is added to `seed`. Both are 0-d tensors on the table's
    device, so they can change between the replays of a CUDA graph.
    """
    _check_table(table, rows)
    _check_factors(rows, coefs, vectors)
    _check_float("table", table, rows.device)
    _check_float("moments", moments, rows.device)
    _check_shape("vectors", vectors, rows.shape[0], table.shape[1])
    _check_shape("moments", moments, table.shape[0], 2)
    if moments.dtype != get_accumulation_dtype(table.dtype) or not moments.is_contiguous():
        raise TypeError(
            f"moments must be contiguous {get_accumulation_dtype(table.dtype)}, not {moments.dtype}"
        )
    if mean_squares is not None:
        _check_float("mean_squares", mean_squares, rows.device)
        _check_shape("mean_squares", mean_squares, table.shape[0])
    if lr_scale is not None:
        _check_float("lr_scale", lr_scale, rows.device)
        _check_shape("lr_scale", lr_scale)
    if seed_offset is not None:
        _check_int64("seed_offset", seed_offset, rows.device)
        _check_shape("seed_offset", seed_offset)


def _check_shape(name: str, tensor: Tensor, *expected: int) -> None:
    if tensor.shape != expected:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(expected)}")


def _check_float(name: str, tensor: Tensor, device: torch.device) -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
    _check_device(name, tensor, device)


def _check_int64(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype != torch.int64:
        raise TypeError(f"{name} must have dtype torch.int64, not {tensor.dtype}")
    _check_device(name, tensor, device)


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but the other arguments are on {device}")


def _check_table(table: Tensor, rows: Tensor) -> None:
    if table.dim() != 2 or table.shape[0] == 0:
        raise ValueError(f"table has shape {list(table.shape)}, expected [rows, width] with at least one row")
    _check_rows(rows, table.device)


def _check_gather(table: Tensor, rows: Tensor, name: str, operand: Tensor) -> None:
    _check_table(table, rows)
    _check_float(name, operand, rows.device)
    if table.is_floating_point():
        return
    packing, width = PACKINGS.get(table.dtype), get_table_width(table)
    if packing is None:
        raise TypeError(f"table must have a floating-point dtype, not {table.dtype}")
    if width < 1 or width != align_width(width) or packing.get_row_bytes(width) != table.shape[1]:
        raise TypeError(
            f"a table of dtype {table.dtype} must be packed, but table.shape[1]={table.shape[1]} "
            "is not the size in bytes of a packed row"
        )


def _check_rows(rows: Tensor, device: torch.device) -> None:
    _check_int64("rows", rows, device)
    if rows.dim() == 0:
        raise ValueError("rows has shape [], expected [..., pairs]")


def _check_factors(rows: Tensor, coefs: Tensor, vectors: Tensor) -> None:
    _check_rows(rows, coefs.device)
    _check_float("coefs", coefs, rows.device)
    _check_float("vectors", vectors, rows.device)
    if rows.dim() != 2:
        raise ValueError(f"rows has shape {list(rows.shape)}, expected [tokens, pairs]")
    _check_shape("coefs", coefs, *rows.shape)
    _check_shape("vectors", vectors, rows.shape[0], vectors.shape[-1])
