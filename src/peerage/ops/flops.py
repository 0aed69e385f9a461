"""The formulas with which `FlopCounterMode` counts the ops. As in PyTorch, only multiply-adds count."""

from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula

from peerage.ops import contracts, matmul  # noqa: F401  # Importing them defines the ops.

_ops = torch.ops.peerage


@register_flop_formula(_ops.product_topk)
def _count_key_scoring_flops(queries: Size, keys: Size, *args: Any, **kwargs: Any) -> int:
    token_count, head_count, _, width = queries
    return 2 * token_count * head_count * keys[1] * width


@register_flop_formula(_ops.gather_dot)
def _count_gather_dot_flops(table: Size, rows: Size, vectors: Size, *args: Any, **kwargs: Any) -> int:
    return 2 * rows.numel() * vectors[-1]


@register_flop_formula(_ops.gather_sum)
def _count_gather_sum_flops(table: Size, rows: Size, *args: Any, out_shape: Size, **kwargs: Any) -> int:
    return 2 * rows.numel() * out_shape[-1]


@register_flop_formula([_ops.row_sum, _ops.row_squares])
def _count_row_gradient_flops(rows: Size, coefs: Size, vectors: Size, *args: Any, **kwargs: Any) -> int:
    return 2 * rows.numel() * vectors[-1]


@register_flop_formula(_ops.row_update)
def _count_row_update_flops(table: Size, moments: Size, rows: Size, *args: Any, **kwargs: Any) -> int:
    return 2 * rows.numel() * table[-1]


@register_flop_formula(_ops.cpu_linear)
def _count_linear_flops(x: Size, weight: Size, *args: Any, **kwargs: Any) -> int:
    return 2 * x[0] * weight.numel()
