"""Reference implementations of `gather_dot` and `gather_sum`."""

import torch
from torch import Tensor

from peerage.ops.packing import unpack_rows
from peerage.ops.precision import get_accumulation_dtype

# Both avoid matmul, which autocast and TF32 would run at lower precision than `get_accumulation_dtype`.


def gather_dot(out: Tensor, table: Tensor, rows: Tensor, vectors: Tensor, tag: Tensor | None) -> None:
    dtype = get_accumulation_dtype(table.dtype, vectors.dtype)
    dots = _gather_rows(table, rows).to(dtype).mul_(vectors[..., None, :]).sum(dim=-1)
    out.copy_(torch.where(rows >= 0, dots, 0))


def gather_sum(out: Tensor, table: Tensor, rows: Tensor, coefs: Tensor, tag: Tensor | None) -> None:
    dtype = get_accumulation_dtype(table.dtype, coefs.dtype)
    terms = _gather_rows(table, rows).to(dtype).mul_(coefs[..., None])
    out.copy_(terms.masked_fill_(rows[..., None] < 0, 0).sum(dim=-2))


def _gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    return table[rows] if table.is_floating_point() else unpack_rows(table[rows])
