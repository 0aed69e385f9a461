"""The constructor arguments of `peer-pytorch`'s layers, without importing that package."""

from typing import Any

from torch import nn

_EXPERT_DEFAULTS = {
    "num_experts": 1_000_000,
    "activation": nn.GELU,
    "dim_key": None,
    "product_key_topk": None,
    "pre_rmsnorm": False,
    "non_competing_scores": True,
    "dropout": 0.0,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "PEER": {**_EXPERT_DEFAULTS, "heads": 8, "num_experts_per_head": 16, "separate_embed_per_head": False},
    "PEERLora": {**_EXPERT_DEFAULTS, "heads": 4, "num_experts_per_head": 4, "expansion_factor": 2.0},
    "PK": {
        "heads": 8,
        "dim_key": None,
        "num_keys": 1000,
        "product_keys": 2,
        "product_key_topk": None,
        "final_topk": 16,
        "num_experts_per_head": 16,
    },
    "PKAttention": {
        "causal": True,
        "heads": 8,
        "num_key_values": 1_000_000,
        "key_value_pk_topk": 16,
        "dim_key": None,
        "product_keys": 2,
        "pre_rmsnorm": False,
        "dropout": 0.0,
    },
}


def apply_defaults(class_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments`, completed with the defaults of the `peer-pytorch` class `class_name`."""
    if unexpected := arguments.keys() - _DEFAULTS[class_name].keys() - {"dim"}:
        raise TypeError(
            f"unexpected arguments for peer-pytorch's {class_name}: {', '.join(sorted(unexpected))}"
        )
    return _DEFAULTS[class_name] | arguments


def get_layer_class_name(module: Any) -> str | None:
    """Return the name of the `peer-pytorch` layer class that `module` is an instance of, or None."""
    names = (cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("PEER_pytorch"))
    return next((name for name in names if name in (*_DEFAULTS, "ChunkedPEER")), None)


def get_constructor_arguments(module: Any) -> dict[str, Any]:
    """Return constructor arguments that reproduce the `peer-pytorch` layer `module`."""
    class_name = get_layer_class_name(module)
    if class_name == "ChunkedPEER":
        return {"seq_chunk_size": module.seq_chunk_size, **get_constructor_arguments(module.peer)}
    if class_name == "PK":
        product_keys, num_keys, heads, dim_key = module.keys.shape
        sizes = {"heads": heads, "dim_key": dim_key, "num_keys": num_keys, "product_keys": product_keys}
        return {**sizes, "product_key_topk": module.topk, "final_topk": module.final_topk}

    arguments = {
        "heads": module.heads,
        "pre_rmsnorm": hasattr(module.norm, "gamma"),
        "dropout": module.dropout.p,
    }
    if class_name == "PKAttention":
        router = module.to_kv_pk_indices
        arguments |= {"key_value_pk_topk": router.final_topk, "product_keys": router.product_keys}
        return arguments | {"causal": module.causal, "num_key_values": module.num_key_values}

    arguments |= {
        "num_experts": module.num_experts,
        "num_experts_per_head": module.num_experts_per_head_topk,
        "activation": lambda: module.activation,
        "dim_key": module.keys.shape[3],
        "product_key_topk": module.product_key_topk,
        "non_competing_scores": isinstance(module.score_activation, nn.ReLU),
    }
    if class_name == "PEER":
        return arguments | {"separate_embed_per_head": module.separate_embed_per_head}
    # Adding 0.5 prevents `int(dim * expansion_factor)` from rounding down to `out_features - 1`.
    return arguments | {"expansion_factor": (module.proj_in.out_features + 0.5) / module.proj_in.in_features}
