"""The shared parts of the context managers that register hooks on a model's routers."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from peerage.layers.router import BaseRouter


def get_named_routers(model: nn.Module) -> dict[str, BaseRouter]:
    """Return each router of `model` by the name of its layer, or by its own name unless that is `router`."""
    routers = {}
    for name, module in model.named_modules():
        if isinstance(module, BaseRouter):
            parent_name, _, attribute_name = name.rpartition(".")
            routers[parent_name if attribute_name == "router" else name] = module
    return routers


def require_named_routers(model: nn.Module) -> dict[str, BaseRouter]:
    if routers := get_named_routers(model):
        return routers
    raise ValueError(f"model, a {type(model).__name__}, contains no peerage router")


@contextmanager
def create_hook_stack() -> Iterator[ExitStack]:
    """Yield a stack for hook handles. Until it closes, compiled functions run eagerly.

    A compiled graph would ignore every hook that was registered after it was traced.
    """
    with ExitStack() as hooks:
        # Without Dynamo there is no compiled graph yet, and `set_stance` would spend seconds importing it.
        if "torch._dynamo" in sys.modules:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        yield hooks
