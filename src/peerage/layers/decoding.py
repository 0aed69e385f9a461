"""The decoding fast path: a few tokens on the CPU, without gradients, in one fused call.

The call runs no submodule, so it applies only if each is of the expected class and has no hook.
Otherwise the functions here return None, and the layer takes the unfused path.
"""

import torch
from torch import Tensor, nn

from peerage.layers.activations import Tilt
from peerage.layers.modules import is_cpu_parameter, is_unmodified
from peerage.layers.norms import RMSNorm
from peerage.ops.fused import ExpertWeights, RouterWeights, can_bypass_dispatcher, run_fused
from peerage.tables import QuantizedTable, Table

_MAX_PAIRS = 4096  # With more (token, expert) pairs, PyTorch's vectorized gates and activation are faster.


def can_decode(x: Tensor, dim: int, experts_per_token: int) -> bool:
    """Return whether the fast path applies to the input `x`, which should be `[..., dim]`."""
    return (
        can_bypass_dispatcher(x)
        and type(x) is Tensor
        and 0 < x.numel() * experts_per_token <= _MAX_PAIRS * dim
        and not torch.is_autocast_enabled("cpu")
    )


def decode_peer(
    x: Tensor,
    router_weights: RouterWeights,
    norm: nn.Module | None,
    down: Table,
    activation: nn.Module,
    dropout: nn.Dropout,
    up: Table,
) -> Tensor | None:
    """Return the output of the PEER layer with these submodules, up to rounding."""
    if not is_unmodified(activation, nn.GELU, Tilt) or getattr(activation, "approximate", "none") != "none":
        return None
    if not is_unmodified(dropout, nn.Dropout) or (dropout.training and dropout.p):
        return None
    norm_weight = None if norm is None else get_plain_weight(norm, RMSNorm)
    down_weight, up_weight = (
        get_plain_weight(down, Table, QuantizedTable),
        get_plain_weight(up, Table, QuantizedTable),
    )
    if down_weight is None or up_weight is None or (norm_weight is None and norm is not None):
        return None

    def prefetch_rows(rows: Tensor) -> None:
        for table in down, up:
            if table.prefetch is not None:
                table.prefetch(table.weight, rows)

    is_mapped = down.prefetch is not None or up.prefetch is not None
    use_gelu = type(activation) is nn.GELU
    experts = ExpertWeights(
        norm_weight, down_weight, up_weight, use_gelu, prefetch_rows if is_mapped else None
    )
    return run_fused(x, router_weights, experts)


def get_plain_weight(module: nn.Module, *classes: type) -> Tensor | None:
    """Return the weight of a module that is exactly one of `classes`, has no hook, and is on the CPU."""
    weight = module.weight if is_unmodified(module, *classes) else None
    return weight if is_cpu_parameter(weight) else None
