"""The entry point of the fused CPU call for a few tokens, where dispatch overhead would dominate."""

from collections.abc import Callable
from typing import NamedTuple, overload

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import has_torch_function_unary

from peerage.ops import backends
from peerage.utils import torch_compat


class RouterWeights(NamedTuple):
    """A router's tensors and settings. The expert indices of head `h` start at `h * rows_per_head`."""

    query: Tensor
    keys: Tensor
    sizes: list[int]
    heads: int
    k: int
    candidates: int
    score_scale: float
    use_softmax: bool
    rows_per_head: int


class ExpertWeights(NamedTuple):
    """A PEER layer's tensors and settings, except the router's. The activation is GELU or `Tilt`."""

    norm_weight: Tensor | None
    down: Tensor
    up: Tensor
    use_gelu: bool
    prefetch_rows: Callable[[Tensor], None] | None


def can_bypass_dispatcher(x: object) -> bool:
    """Return whether `x` is a CPU tensor, and neither autograd, a compiler nor a mode intercepts its ops."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or not (isinstance(x, Tensor) and x.is_cpu)
        or has_torch_function_unary(x)
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or torch_compat.may_have_dispatch_mode()
        or torch_compat.may_have_transform()
        or unpack_dual(x).tangent is not None
        # Reentrant checkpointing repeats this pass with gradients, and needs bitwise equal results.
        or torch_compat.may_be_in_autograd_function()
        or not hasattr(backends.get_backend("cpu"), "run_fused")
    )


@overload
def run_fused(x: Tensor, router: RouterWeights) -> tuple[Tensor, Tensor, Tensor] | None: ...
@overload
def run_fused(x: Tensor, router: RouterWeights, experts: ExpertWeights) -> Tensor | None: ...
def run_fused(
    x: Tensor, router: RouterWeights, experts: ExpertWeights | None = None
) -> tuple[Tensor, Tensor, Tensor] | Tensor | None:
    """Return a router's experts, scores and gates, or with `experts` the output of the PEER layer.

    It requires `can_bypass_dispatcher(x)`, and returns None if the kernels do not support the tensors.
    """
    return backends.get_backend("cpu").run_fused(x, router, experts)


def compute_checksum(tensor: Tensor) -> bytes:
    """Return a checksum of the values, at memory bandwidth. It requires `can_bypass_dispatcher`."""
    return backends.get_backend("cpu").compute_checksum(tensor)
