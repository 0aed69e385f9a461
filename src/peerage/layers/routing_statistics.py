"""Statistics of expert usage and load balance."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from peerage.layers.modules import is_recomputing
from peerage.layers.router import BaseRouter, Route
from peerage.layers.router_hooks import create_hook_stack, get_named_routers


@dataclass
class RoutingStats:
    """The statistics of one router. `load` is the total gate weight of each expert."""

    load: Tensor

    @property
    def usage(self) -> float:
        """The fraction of the experts with nonzero load."""
        return int(self.load.count_nonzero()) / len(self.load)

    @property
    def unevenness(self) -> float:
        """The KL divergence of the normalized load `z` from the uniform distribution: `log N + Σ z log z`.

        It is 0 if all `N` experts have equal load, and `log N` if one expert has all the load.
        """
        load = self.load.cpu().double()
        probabilities = load / load.sum()
        return math.log(len(probabilities)) + float(probabilities.xlogy(probabilities).sum())


@contextmanager
def routing_stats(model: nn.Module) -> Iterator[dict[str, RoutingStats]]:
    """Record the routing of every forward pass inside the `with` block, where compiled code runs eagerly.

    ```python
    with routing_stats(model) as stats:
        model(tokens)
    print({name: layer_stats.usage for name, layer_stats in stats.items()})
    ```

    Args:
        model: A module that contains one or more routers.

    Yields:
        A dict from the name of each router's layer to a `RoutingStats`, which has `load`, `usage` and
        `unevenness`.

    Shape:
        load: `[num_experts]`, or `[heads * num_experts]` with `separate_embed_per_head`.
    """
    stats = {}
    with create_hook_stack() as hooks:
        for name, router in get_named_routers(model).items():
            stats[name] = RoutingStats(torch.zeros(router.num_rows, device="cpu"))
            hook = functools.partial(_accumulate_load, stats[name])
            hooks.enter_context(router.register_forward_hook(hook))
        yield stats


def _accumulate_load(stats: RoutingStats, router: BaseRouter, inputs: Any, route: Route) -> None:
    if is_recomputing():
        return
    # Padding has expert -1 and gate 0.
    gates = route.gates.detach().flatten().float().nan_to_num(0, 0, 0)
    stats.load = stats.load.to(gates.device).index_add_(0, route.experts.flatten().clamp_min(0), gates)
