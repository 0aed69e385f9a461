"""Creating a `FactoredGrad`, or its traceable subclass while `torch.compile` traces a backward pass."""

from typing import Any

import torch
from torch import Tensor

from peerage.ops.factored import FactoredGrad, Factors, GradState
from peerage.ops.precision import get_accumulation_dtype
from peerage.ops.sort_cache import copy_rows, enable_sort_cache
from peerage.ops.tokens import flatten_tokens
from peerage.utils.torch_compat import is_fake


class _TraceableGrad(FactoredGrad):
    """A `FactoredGrad` with the `__tensor_flatten__` protocol, through which `torch.compile` traces it.

    Real gradients omit the protocol, because Dynamo fails on a plain parameter whose `.grad` does.
    """

    _rows = property(lambda self: self.factors.rows)
    _coefs = property(lambda self: self.factors.coefs)
    _vectors = property(lambda self: self.factors.vectors)
    _dense = property(lambda self: self.state.dense)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["_rows", "_coefs", "_vectors"] if self.is_factored else ["_dense"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, shape: Any, stride: Any) -> Tensor:
        if "_dense" in inner:
            state = GradState(dense=inner["_dense"])
        else:
            rows, coefs, vectors = inner.values()
            # With CUDA graphs, each call of a compiled function may return the same tensor object.
            rows = rows if is_fake(rows) else enable_sort_cache(rows.detach())
            state = GradState([Factors(rows, coefs, vectors)])
        inner_tensor = next(iter(inner.values()))
        return _select_grad_class(inner_tensor)(state, shape, dtype, inner_tensor.device)


def _select_grad_class(inner_tensor: Tensor) -> type[FactoredGrad]:
    return _TraceableGrad if is_fake(inner_tensor) else FactoredGrad


def create_factored_grad(factors: Factors, table: Tensor) -> FactoredGrad:
    """Return a gradient for `table` from a copy of `factors`, which the caller may later overwrite.

    The factors may have any number of leading dimensions.
    """
    rows, coefs, vectors = factors
    # In the accumulation dtype, the coefficients can be scaled without 16-bit rounding or overflow.
    coefs = flatten_tokens(coefs).to(get_accumulation_dtype(table.dtype), copy=True)
    term = Factors(copy_rows(rows), coefs, flatten_tokens(vectors).clone())
    return _select_grad_class(rows)(GradState([term]), table.shape, table.dtype, table.device)


with torch.inference_mode(False):
    _zero = torch.zeros(1, 1, device="cpu", dtype=torch.float32)
    _tag_state = GradState([Factors(_zero.long(), _zero.clone(), _zero.clone())])
    _TRACEABLE_TAG = _TraceableGrad(_tag_state, _zero.shape, _zero.dtype, _zero.device)


def get_factored_tag(rows: Tensor) -> Tensor:
    """Return the `tag` argument that makes a gather of `rows` produce a factored gradient.

    It is a tensor, not a flag, because `torch.compile` lets a backward pass return a tensor subclass only
    if the forward pass received one. In eager mode any tensor works, and a plain one dispatches faster.
    """
    return _TRACEABLE_TAG if torch.compiler.is_compiling() else rows
