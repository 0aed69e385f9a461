"""Recording each token's experts, gates and activations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from peerage.layers.base import RoutedLayer
from peerage.layers.modules import is_recomputing
from peerage.layers.router import Route
from peerage.layers.router_hooks import create_hook_stack, require_named_routers


@dataclass
class RouteRecord:
    """One call of a layer. All tensors are detached, and `[..., heads * k]`."""

    experts: Tensor
    gates: Tensor
    activations: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        """The coefficients of the experts' output vectors, before dropout."""
        return self.gates if self.activations is None else self.gates * self.activations


@contextmanager
def record_routes(model: nn.Module) -> Iterator[dict[str, list[RouteRecord]]]:
    """Record each token's experts, gates and activations in every forward pass inside the `with` block.

    Compiled code runs eagerly inside the block.

    ```python
    with record_routes(model) as routes:
        model(tokens)
    (record,) = routes["transformer.blocks.2.ffn"]
    record.experts, record.gates, record.activations      # all [batch, length, heads * k]
    ```

    Args:
        model: A module that contains one or more routers.

    Yields:
        A dict from the name of each router's layer to a list with one `RouteRecord` per call. A record has
        `experts`, `gates`, `activations`, and `weights`, which is `gates * activations`. If the layer's
        experts have no activation, `activations` is None and `weights` is `gates`.

    Shape:
        experts, gates, activations, weights: `[..., heads * k]`. Padding has expert -1 and gate 0.
    """
    routes = {}
    with create_hook_stack() as hooks:
        for name, router in require_named_routers(model).items():
            recorder, layer = _LayerRecorder(), model.get_submodule(name)
            routes[name] = recorder.records
            hooks.enter_context(router.register_forward_hook(recorder.record_route))
            if isinstance(layer, RoutedLayer) and (source := layer.get_activation_source()) is not None:
                hooks.enter_context(source.register_forward_hook(recorder.record_activations))
        yield routes


class _LayerRecorder:
    """The forward hooks of one layer."""

    def __init__(self) -> None:
        self.records: list[RouteRecord] = []
        # Each thread's record that has no activations yet. Other layers may call the same activation source.
        self._pending: dict[int, RouteRecord] = {}

    def record_route(self, router: nn.Module, inputs: Any, route: Route) -> None:
        if not is_recomputing():
            record = RouteRecord(route.experts.clone(), route.gates.detach().clone())
            self.records.append(record)
            self._pending[threading.get_ident()] = record

    def record_activations(self, source: nn.Module, inputs: Any, activations: Tensor) -> None:
        if (record := self._pending.pop(threading.get_ident(), None)) is not None:
            record.activations = activations.detach().where(record.experts >= 0, 0)
