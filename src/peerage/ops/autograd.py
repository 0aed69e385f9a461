"""Backward formulas. Each calls only differentiable ops, so double backward works."""

from typing import Any

import torch
from torch import Tensor

from peerage.ops.contracts import gather_dot, gather_sum, row_sum
from peerage.ops.factored import Factors
from peerage.ops.factored_tracing import create_factored_grad
from peerage.ops.registry import register_backward
from peerage.ops.tokens import flatten_tokens


def _compute_table_grad(
    table: Tensor, factor_tensors: tuple[Tensor, Tensor, Tensor], factored: bool
) -> Tensor:
    # With `create_graph=True`, the gradient needs an autograd graph, which a `FactoredGrad` does not have.
    if factored and not torch.is_grad_enabled():
        return create_factored_grad(Factors(*factor_tensors), table)
    return Factors(*map(flatten_tokens, factor_tensors)).to_dense(table.shape[0]).to(table.dtype)


def _setup_gather_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, rows, operand, tag = inputs
    ctx.factored = tag is not None
    ctx.save_for_backward(table, rows, operand if table.requires_grad else None)


def _gather_dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    table, rows, vectors = ctx.saved_tensors
    needs_table_grad, _, needs_vectors_grad = ctx.needs_input_grad[:3]
    table_grad = _compute_table_grad(table, (rows, grad, vectors), ctx.factored) if needs_table_grad else None
    vectors_grad = gather_sum(table, rows, grad, None) if needs_vectors_grad else None
    return table_grad, None, vectors_grad, None


def _gather_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    table, rows, coefs = ctx.saved_tensors
    needs_table_grad, _, needs_coefs_grad = ctx.needs_input_grad[:3]
    table_grad = _compute_table_grad(table, (rows, coefs, grad), ctx.factored) if needs_table_grad else None
    coefs_grad = gather_dot(table, rows, grad, None) if needs_coefs_grad else None
    return table_grad, None, coefs_grad, None


def _setup_row_sum_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _row_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, coefs, vectors = ctx.saved_tensors
    return None, gather_dot(grad, rows, vectors, None), gather_sum(grad, rows, coefs, None), None


def _setup_product_topk_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    queries, keys, ctx.sizes, _, _ = inputs
    ctx.save_for_backward(queries, keys, output[1])
    ctx.set_materialize_grads(False)  # The expert indices would get a gradient of zeros.


def _product_topk_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    """Differentiate a score as a sum of `gather_dot`s: sub-keys are the table, sub-queries the vectors."""
    if grad is None:
        return None, None, None, None, None
    queries, keys, experts = ctx.saved_tensors
    key_rows = _compute_key_rows(experts, ctx.sizes, key_set_count=keys.shape[0])
    rows, coefs = key_rows.flatten(0, 2), grad[:, :, None].expand_as(key_rows).flatten(0, 2)
    table = keys.flatten(0, 1)
    query_grad = key_grad = None
    if ctx.needs_input_grad[0]:
        query_grad = gather_sum(table, rows, coefs, None).view(queries.shape)
    if ctx.needs_input_grad[1]:
        key_grad = row_sum(rows, coefs, queries.flatten(0, 2), table.shape[0]).view(keys.shape)
    return query_grad, key_grad, None, None, None


def _compute_key_rows(experts: Tensor, sizes: list[int], key_set_count: int) -> Tensor:
    """Return each expert's sub-key indices into `keys.flatten(0, 1)`, as `[tokens, heads, factors, k]`."""
    key_rows, first_key = [], sum(sizes)
    for size in reversed(sizes[1:]):
        quotient, first_key = experts.div(size, rounding_mode="trunc"), first_key - size
        key_rows.append(experts.sub(quotient, alpha=size) + first_key)
        experts = quotient
    rows = torch.stack([experts, *reversed(key_rows)], 2)
    if key_set_count == 1:
        return rows
    return rows + torch.arange(0, key_set_count * sum(sizes), sum(sizes), device=rows.device)[:, None, None]


register_backward("gather_dot", _setup_gather_context, _gather_dot_backward)
register_backward("gather_sum", _setup_gather_context, _gather_sum_backward)
register_backward("row_sum", _setup_row_sum_context, _row_sum_backward)
register_backward("product_topk", _setup_product_topk_context, _product_topk_backward)
