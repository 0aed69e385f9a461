"""Helpers for `nn.Module` subclasses."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from peerage.utils.torch_compat import may_have_forward_hooks

_tracker = ModuleTracker()


def reset_children(module: nn.Module) -> None:
    """Call `reset_parameters` on the nearest descendants of `module` that define it."""
    for child in module.children():
        if hasattr(child, "reset_parameters"):
            child.reset_parameters()  # type: ignore[operator]
        else:
            reset_children(child)


def is_recomputing() -> bool:
    """Return whether activation checkpointing is recomputing this call, which statistics must skip."""
    return not torch.compiler.is_compiling() and _tracker.is_bw


def is_unmodified(module: Any, *classes: type) -> bool:
    """Return whether `module` is exactly of one of `classes`, with no hook or wrapper on its `forward`."""
    return type(module) in classes and not (may_have_forward_hooks(module) or "forward" in module.__dict__)


def is_cpu_parameter(weight: Any) -> TypeGuard[Tensor]:
    # `isinstance` would also accept a DTensor that is marked as a parameter.
    return issubclass(type(weight), nn.Parameter) and weight.is_cpu
