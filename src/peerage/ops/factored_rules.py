"""The ATen ops that `FactoredGrad` computes on its factors. Each rule is named after its op."""

from typing import Any

import torch
from torch import Tensor

from peerage.ops.factored import FactoredGrad, GradState, register_rule
from peerage.ops.precision import get_accumulation_dtype
from peerage.ops.sort_cache import enable_sort_cache
from peerage.utils import torch_compat

aten = torch.ops.aten


def _are_factored(*grads: Any) -> bool:
    """Return whether all `grads` are stored as factors and have the same shape, dtype and device."""
    first = grads[0]
    return all(
        isinstance(grad, FactoredGrad)
        and grad.is_factored
        and (grad.shape, grad.dtype, grad.device) == (first.shape, first.dtype, first.device)
        for grad in grads
    )


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (value.numel() == 1 and value.dim() <= 2)


@register_rule(aten.detach.default, aten.alias.default)
def _alias(grad: FactoredGrad) -> Tensor:
    return grad.wrap_state(grad.state)


@register_rule(aten.clone.default)
def _clone(grad: FactoredGrad, memory_format: Any = None) -> Any:
    return grad.wrap_state(GradState(list(grad.state.terms))) if _are_factored(grad) else NotImplemented


@register_rule(aten.new_empty_strided.default)
def _new_empty_strided(grad: FactoredGrad, shape: list[int], stride: list[int], **options: Any) -> Any:
    # Autograd calls this op and then `copy_` to clone a gradient that a hook still references.
    requested = (tuple(shape), tuple(stride), options.get("dtype") or grad.dtype)
    if (
        requested != (grad.shape, grad.stride(), grad.dtype)
        or (options.get("device") or grad.device) != grad.device
    ):
        return NotImplemented
    return grad.wrap_state(GradState())


@register_rule(aten.empty_like.default, aten.zeros_like.default)
def _zeros_like(grad: FactoredGrad, **options: Any) -> Tensor:
    return torch.zeros_like(
        torch.empty((), dtype=grad.dtype, device=grad.device).expand(grad.shape), **options
    )


@register_rule(aten.copy_.default)
def _copy_(grad: Any, source: Any, non_blocking: bool = False) -> Any:
    if not _are_factored(grad, source):
        return NotImplemented
    grad.state.terms = list(source.state.terms)
    return grad


@register_rule(aten.zero_.default)
def _zero_(grad: FactoredGrad) -> Any:
    if grad.state.may_be_aliased:
        return NotImplemented
    grad.state.terms, grad.state.dense = [], None
    return grad


@register_rule(aten.add.Tensor)
def _add(grad: Any, other: Any, alpha: float = 1) -> Any:
    if alpha != 1 or not _are_factored(grad, other):
        return NotImplemented
    return grad.wrap_state(GradState(grad.state.terms + other.state.terms))


@register_rule(aten.add_.Tensor)
def _add_(grad: Any, other: Any, alpha: float = 1) -> Any:
    if alpha != 1 or not _are_factored(other) or other.shape != grad.shape:
        return NotImplemented
    if not _are_factored(grad, other):
        total = grad.densify_for_accumulation() if isinstance(grad, FactoredGrad) else grad
        total.add_(other.factors.to_dense(other.shape[0]))
        return grad
    grad.state.terms = grad.state.terms + other.state.terms
    factor_bytes = sum(factor.nbytes for term in grad.state.terms for factor in term)
    if factor_bytes > grad.numel() * get_accumulation_dtype(grad.dtype).itemsize:
        grad.densify_for_accumulation()
    return grad


@register_rule(aten.mul_.Tensor, aten.mul_.Scalar)
def _mul_(grad: Any, scale: Tensor | float) -> Any:
    if not _are_factored(grad) or not _is_scalar(scale):
        return NotImplemented
    grad.state.terms = [
        term._replace(coefs=(term.coefs * scale).to(term.coefs.dtype)) for term in grad.state.terms
    ]
    return grad


@register_rule(aten.div_.Tensor, aten.div_.Scalar)
def _div_(grad: Any, scale: Tensor | float) -> Any:
    if not _are_factored(grad) or not _is_scalar(scale):
        return NotImplemented
    return _mul_(grad, torch.as_tensor(scale, dtype=get_accumulation_dtype(grad.dtype)).reciprocal())


@register_rule(aten.mul.Tensor, aten.mul.Scalar)
def _mul(grad: Any, scale: Tensor | float) -> Any:
    return _mul_(_clone(grad), scale) if _are_factored(grad) else NotImplemented


@register_rule(aten.div.Tensor, aten.div.Scalar)
def _div(grad: Any, scale: Tensor | float) -> Any:
    return _div_(_clone(grad), scale) if _are_factored(grad) else NotImplemented


@register_rule(aten.masked_fill.Scalar)
def _masked_fill(grad: Any, mask: Tensor, value: float) -> Any:
    """Zero whole rows by setting the row index of their pairs to -1."""
    if not _are_factored(grad) or value != 0 or mask.shape != (grad.shape[0], 1):
        return NotImplemented
    terms = [
        term._replace(rows=enable_sort_cache(term.rows.masked_fill(mask[:, 0][term.rows], -1)))
        for term in grad.state.terms
    ]
    return grad.wrap_state(GradState(terms))


@register_rule(aten.linalg_vector_norm.default)
def _vector_norm(
    grad: Any, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if not _are_factored(grad) or order != 2 or dim is not None or keepdim:
        return NotImplemented
    total = grad.factors.compute_squared_norms(grad.shape[0]).sum()
    return torch.sqrt(total, out=torch.empty_like(total, dtype=dtype or grad.dtype))


@register_rule(torch_compat.foreach_norm.Scalar)
def _foreach_norm(grads: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(grad, order, dtype=dtype) for grad in grads]


@register_rule(torch_compat.foreach_mul_.Tensor, torch_compat.foreach_mul_.Scalar)
def _foreach_mul_(grads: list[Tensor], scale: Tensor | float) -> None:
    for grad in grads:
        grad.mul_(scale)


@register_rule(torch_compat.foreach_div_.Tensor, torch_compat.foreach_div_.Scalar)
def _foreach_div_(grads: list[Tensor], scale: Tensor | float) -> None:
    for grad in grads:
        grad.div_(scale)


@register_rule(torch_compat.foreach_zero_.default)
def _foreach_zero_(grads: list[Tensor]) -> None:
    for grad in grads:
        grad.zero_()


@register_rule(torch_compat.check_finite_and_unscale_.default)
def _check_finite_and_unscale_(grads: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Implement `GradScaler.unscale_`. A row's squared norm is finite only if all of its values are."""
    tensors_to_check = []
    for grad in grads:
        if _are_factored(grad):
            grad.mul_(inverse_scale)
            tensors_to_check.append(grad.factors.compute_squared_norms(grad.shape[0]))
        else:
            tensors_to_check.append(grad.densify() if isinstance(grad, FactoredGrad) else grad)
    for tensor in tensors_to_check:
        torch_compat.check_finite_and_unscale_([tensor], found_inf, inverse_scale)
