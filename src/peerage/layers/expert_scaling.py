"""Ablating or scaling chosen experts."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from peerage.layers.pk import PK
from peerage.layers.router import Route
from peerage.layers.router_hooks import create_hook_stack, require_named_routers
from peerage.utils.torch_compat import is_inside_autograd_function

type Experts = int | Iterable[int] | Tensor


@contextmanager
def scale_experts(
    model: nn.Module, experts: Experts | Mapping[str, Experts], scale: float = 0.0
) -> Iterator[None]:
    """Multiply the gates of `experts` by `scale` in every forward pass inside the `with` block.

    The other gates are not renormalized, and no weight is modified. The scales of nested blocks multiply.
    Compiled code runs eagerly inside the block. Activation checkpointing requires `use_reentrant=False`, and
    that `backward` is called inside the block too.

    ```python
    with scale_experts(model, {"transformer.blocks.2.ffn": [7, 4242]}):
        ablated_logits = model(tokens)
    with scale_experts(layer, [7], scale=4):
        amplified = layer(x)
    ```

    Args:
        model: A module that contains one or more routers.
        experts: A dict from a layer's name, as in `record_routes`, to the indices of its experts or to a
            boolean mask over them. If `model` has one router, pass the indices or the mask alone.
        scale: The multiplier of the gates. 0 ablates the experts.
    """
    if not math.isfinite(scale):
        raise ValueError(f"{scale=} must be finite")
    routers = require_named_routers(model)
    layer_names = ", ".join(map(repr, routers))
    if not isinstance(experts, Mapping):
        if len(routers) > 1:
            raise ValueError(
                f"model has {len(routers)} routed layers, so experts must be a dict "
                f"whose keys are among {layer_names}"
            )
        experts = dict.fromkeys(routers, experts)
    with create_hook_stack() as hooks:
        for name, layer_experts in experts.items():
            if name not in routers:
                raise ValueError(f"model has no routed layer {name!r}, only {layer_names}")
            if isinstance(model.get_submodule(name), PK):
                raise ValueError(f"layer {name!r} is a PK, which returns scores and has no gates to scale")
            if len(indices := _to_sorted_indices(layer_experts, name, routers[name].num_rows)):
                # The hook runs first, so that every recording hook sees the scaled gates.
                hook = functools.partial(_scale_gates, indices, scale)
                hooks.enter_context(routers[name].register_forward_hook(hook, prepend=True))
        yield


def _to_sorted_indices(experts: Experts, layer_name: str, row_count: int) -> Tensor:
    values = torch.as_tensor(list(experts) if isinstance(experts, Set | Iterator) else experts)
    if values.dtype == torch.bool:
        if values.shape != (row_count,):
            raise ValueError(
                f"the mask of layer {layer_name!r} has shape {list(values.shape)}, expected [{row_count}]"
            )
        return values.nonzero().flatten()
    if values.is_floating_point() and values.numel():
        raise TypeError(f"the experts of layer {layer_name!r} must be integers, not {values.dtype}")
    indices = values.long().unique()
    if len(invalid := indices[(indices < 0) | (indices >= row_count)]):
        raise IndexError(
            f"expert {int(invalid[0])} of layer {layer_name!r} must be from 0 to {row_count - 1}"
        )
    return indices


def _scale_gates(indices: Tensor, scale: float, router: nn.Module, inputs: Any, route: Route) -> Route:
    if is_inside_autograd_function():
        raise RuntimeError(
            "scale_experts requires activation checkpointing with use_reentrant=False, because the "
            "reentrant kind computes wrong gradients without an error if backward runs after the block"
        )
    # `torch.isin` would sort `indices` again on every call.
    indices = indices.to(route.experts.device)
    is_selected = indices[torch.searchsorted(indices[:-1], route.experts)] == route.experts
    return route._replace(gates=torch.where(is_selected, route.gates * scale, route.gates))
