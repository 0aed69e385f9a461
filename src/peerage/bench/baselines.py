"""The layers of `peer-pytorch` and `product-key-memory`, loaded with the weights of a peerage layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from peerage.bench.case import Case
from peerage.interop.peer_pytorch import MODULE_NAMES
from peerage.layers.base import ProductKeyLayer
from peerage.layers.settings import drop_settings


class UnsupportedCaseError(Exception):
    """An implementation cannot run a case, or cannot run it on this machine."""


def build_baseline(layer: ProductKeyLayer, case: Case) -> nn.Module:
    """Return the equivalent `peer-pytorch` layer (for PKM, `product-key-memory`), sharing the tables."""
    num_keys = math.isqrt(case.num_experts)
    if num_keys**2 != case.num_experts or case.k > num_keys or case.dim % 2:
        raise UnsupportedCaseError(
            "requires an even --dim, and a --num-experts that is a perfect square and at least --k squared"
        )
    if case.layer == "attention" and (case.heads, case.dim_key) != (8, case.dim // 2):
        raise UnsupportedCaseError(f"requires --heads 8 and --dim-key {case.dim // 2} (half of --dim)")
    if case.k == 1 and case.layer in ("attention", "pkm"):
        raise UnsupportedCaseError("does not support the ReLU gates that --k 1 uses")
    try:
        with torch.device("meta"):
            baseline = _build_module(case, num_keys)
    except ImportError as error:
        raise UnsupportedCaseError(f"{error.name} is not installed") from error
    baseline.load_state_dict(_convert_state_dict(layer, case), assign=True)
    return baseline


def _build_module(case: Case, num_keys: int) -> nn.Module:
    if case.layer == "pkm":
        from product_key_memory import PKM

        memory = PKM(case.dim, heads=case.heads, num_keys=num_keys, topk=case.k, dim_head=case.dim_key)
        memory.norm = nn.Identity()  # The peerage layer has no query norm, and both must do the same work.
        return memory

    import PEER_pytorch

    options: dict[str, Any] = {"heads": case.heads, "dim_key": case.dim_key}
    if case.layer == "pk":
        return PEER_pytorch.PK(case.dim, num_keys=num_keys, final_topk=case.k, **options)
    options["pre_rmsnorm"] = True
    if case.layer == "attention":
        return PEER_pytorch.PKAttention(
            case.dim, num_key_values=num_keys**2, key_value_pk_topk=case.k, **options
        )
    options["non_competing_scores"] = case.k == 1
    layer_class = PEER_pytorch.PEER if case.layer == "peer" else PEER_pytorch.PEERLora
    return layer_class(case.dim, num_experts=num_keys**2, num_experts_per_head=case.k, **options)


@torch.no_grad()
def compute_per_head_keys(layer: ProductKeyLayer) -> Tensor:
    """Return `[heads, sum(sizes), dim_key]` sub-keys with the router's normalization and scale applied."""
    router = layer.router
    return (router.get_scoring_keys() * router.score_scale).to(router.keys.dtype).expand(router.heads, -1, -1)


def _convert_state_dict(layer: ProductKeyLayer, case: Case) -> dict[str, Tensor]:
    """Return the state dict of `layer` with the baseline's key names and tensor layouts."""
    state_dict = drop_settings(layer.state_dict())
    del state_dict["router.keys"]
    keys = compute_per_head_keys(layer).unflatten(1, (2, -1))
    query_weight = state_dict.pop("router.query.weight").unflatten(0, (case.heads, 2, -1))
    if case.layer in ("pk", "attention"):
        keys, query_weight = keys.flip(1).permute(1, 2, 0, 3), query_weight.flip(1)
    else:
        keys = keys.transpose(1, 2)

    baseline_names = {
        f"{peerage_name}.weight": f"{baseline_name}.weight"
        for baseline_name, peerage_name in MODULE_NAMES.items()
    }
    if case.layer != "attention":
        del baseline_names["proj_out.weight"]
    state_dict = {baseline_names.get(name, name): tensor for name, tensor in state_dict.items()}
    if "norm.weight" in state_dict:
        state_dict["norm.gamma"] = state_dict.pop("norm.weight") - 1
    prefix = "to_kv_pk_indices." if case.layer == "attention" else ""
    state_dict[f"{prefix}keys"] = keys.contiguous()
    query_name = "to_queries.weight" if case.layer == "pkm" else f"{prefix}to_queries.0.weight"
    state_dict[query_name] = query_weight.transpose(0, 1).flatten(0, 2)
    return state_dict
