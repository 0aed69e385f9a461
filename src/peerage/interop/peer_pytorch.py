"""Conversion of the layers of `peer-pytorch` 0.2."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from peerage.interop.peer_pytorch_arguments import (
    apply_defaults,
    get_constructor_arguments,
    get_layer_class_name,
)
from peerage.layers import PEER, PK, ChunkedPEER, PEERLora, PKAttention
from peerage.layers.settings import drop_settings
from peerage.tables import Table, get_named_tables

type StateDict = dict[str, Tensor]

# peer-pytorch's routers have unnormalized keys per head, and no learning rate scale.
_ROUTER_OPTIONS: dict[str, Any] = {"share_keys": False, "normalize_keys": False, "router_lr_scale": 1.0}

# Maps the submodule names of peer-pytorch to those of peerage.
MODULE_NAMES = {
    "weight_down_embed": "down",
    "weight_up_embed": "up",
    "proj_in_lora_a": "a_in",
    "proj_in_lora_b": "b_in",
    "proj_out_lora_a": "a_out",
    "proj_out_lora_b": "b_out",
    "to_queries.0": "proj_query",
    "to_out.1": "proj_out",
}


def from_peer_pytorch(source: nn.Module | Mapping[str, Tensor], /, *dim: int, **arguments: Any) -> nn.Module:
    """Convert a `peer-pytorch` layer, or a model that contains some, to one that computes the same function.

    The result shares the storage of the tables with `source`, and copies all other parameters. Training it
    therefore modifies the tables of `source`.

    ```python
    layer = from_peer_pytorch(peer_pytorch_layer)
    layer = from_peer_pytorch(torch.load("state_dict.pt"), dim=512, heads=8, num_experts=1_000_000)
    ```

    Args:
        source: A `PEER`, `PEERLora`, `ChunkedPEER`, `PK` or `PKAttention` of `peer-pytorch`, its state
            dict, or any module that contains such layers.
        *dim: Only with a state dict: the constructor's `dim` argument (default: inferred from the weights).
        **arguments: Only with a state dict: the keyword arguments that the layer was constructed with.
            Omitted arguments take the defaults of `peer-pytorch`.

    Returns:
        The peerage layer with the same class name, input shape and output shape. For a model, a copy of it
        in which each layer is converted.
    """
    if isinstance(source, nn.Module):
        if dim or arguments:
            raise TypeError("source is a module: pass constructor arguments only with a state dict")
        return _convert_model(source)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"source must be a peer-pytorch module or its state dict, not {type(source).__name__}"
        )
    if dim:
        (arguments["dim"],) = dim
    return _convert_state_dict(
        {name: nn.Parameter(value) if value.is_floating_point() else value for name, value in source.items()},
        arguments,
    )


def _convert_model(model: nn.Module) -> nn.Module:
    layers: dict[int, Any] = {}
    for source in _find_layers(model):
        layer = _convert_state_dict(source.state_dict(keep_vars=True), get_constructor_arguments(source))
        layers[id(source)] = layer.train(source.training)
    if not layers:
        raise TypeError(f"{type(model).__name__} is not peer-pytorch's layer, and contains none")
    _merge_tied_tables(nn.ModuleList(layers.values()))
    return copy.deepcopy(model, memo=layers)  # The memo substitutes the converted layers.


def _find_layers(module: nn.Module) -> list[nn.Module]:
    if get_layer_class_name(module) is not None:
        return [module]
    return list(dict.fromkeys(layer for child in module.children() for layer in _find_layers(child)))


def _convert_state_dict(state_dict: StateDict, arguments: dict[str, Any]) -> nn.Module:
    if state_dict and all(name.startswith("peer.") for name in state_dict):
        seq_chunk_size = arguments.pop("seq_chunk_size", 128)
        wrapped_layer = _convert_state_dict(
            {name.removeprefix("peer."): value for name, value in state_dict.items()}, arguments
        )
        return ChunkedPEER(wrapped_layer, seq_chunk_size)  # type: ignore[arg-type]
    if "to_queries.0.weight" not in state_dict:
        raise ValueError(
            "source is not the state dict of a single peer-pytorch layer: "
            f"its first keys are {list(state_dict)[:3]}"
        )
    arguments.setdefault("dim", state_dict["to_queries.0.weight"].shape[1])

    state_dict = dict(state_dict)
    if "weight_down_embed.weight" in state_dict:
        layer = _convert_expert_layer(PEER, state_dict, apply_defaults("PEER", arguments))
    elif "proj_in_lora_a.weight" in state_dict:
        layer = _convert_expert_layer(PEERLora, state_dict, apply_defaults("PEERLora", arguments))
    elif "to_kv_pk_indices.keys" in state_dict:
        layer = _convert_attention(state_dict, apply_defaults("PKAttention", arguments))
    else:
        layer = _convert_pk(state_dict, apply_defaults("PK", arguments))
    _load_converted_weights(layer, state_dict)
    return layer


def _convert_expert_layer(
    layer_class: type[PEER | PEERLora], state_dict: StateDict, arguments: dict[str, Any]
) -> nn.Module:
    use_softmax = not arguments.pop("non_competing_scores")
    if not use_softmax:  # peer-pytorch then selects one expert per head, regardless of this argument.
        arguments["num_experts_per_head"] = 1
    build_activation = arguments.pop("activation")
    layer = layer_class(**arguments, **_ROUTER_OPTIONS, non_competing_scores=True, device="meta")
    # This is set after construction, because the constructor rejects a softmax over one expert.
    layer.router.non_competing_scores = not use_softmax
    layer.activation = copy.deepcopy(build_activation())
    _convert_router_weights(state_dict, "", key_permutation=(0, 2, 1, 3), reverse_sets=False)
    return layer


def _convert_pk(state_dict: StateDict, arguments: dict[str, Any]) -> nn.Module:
    del arguments["num_experts_per_head"]  # peer-pytorch's PK accepts this argument and ignores it.
    _convert_router_weights(state_dict, "", key_permutation=(2, 0, 1, 3), reverse_sets=True)
    return PK(**arguments, **_ROUTER_OPTIONS, device="meta")


def _convert_attention(state_dict: StateDict, arguments: dict[str, Any]) -> nn.Module:
    product_keys, num_keys, router_heads, arguments["dim_key"] = state_dict["to_kv_pk_indices.keys"].shape
    heads, rows_per_head = arguments["heads"], arguments["num_key_values"]
    if heads != router_heads or product_keys > 2:
        raise ValueError(f"peer-pytorch's PKAttention cannot run with {heads=} and {product_keys=}")
    if product_keys == 1 and len(state_dict["keys.weight"]) == heads * rows_per_head:
        # With `product_keys=1`, peer-pytorch selects only from each head's first √num_key_values rows.
        arguments["num_key_values"] = num_keys
        for name in ("keys.weight", "values.weight"):
            state_dict[name] = _create_parameter(
                state_dict[name],
                state_dict[name].unflatten(0, (heads, rows_per_head))[:, :num_keys].flatten(0, 1),
            )
    layer = PKAttention(**arguments, **_ROUTER_OPTIONS, non_competing_scores=True, device="meta")
    layer.router.non_competing_scores = False
    _convert_router_weights(state_dict, "to_kv_pk_indices.", key_permutation=(2, 0, 1, 3), reverse_sets=True)
    return layer


def _convert_router_weights(
    state_dict: StateDict, prefix: str, key_permutation: tuple[int, ...], reverse_sets: bool
) -> None:
    """Convert the router's entries in `state_dict` to peerage's layout, in place.

    `key_permutation` permutes the source keys to `[heads, product_keys, num_keys, dim_key]`. In peerage, the
    first sub-key set is the most significant digit of an expert index. Pass `reverse_sets=True` if it is the
    least significant digit in the source.
    """
    if f"{prefix}keys" not in state_dict:
        raise ValueError(f"the state dict is missing the key {prefix}keys")
    source_keys = state_dict.pop(f"{prefix}keys")
    source_query = state_dict.pop(f"{prefix}to_queries.0.weight")
    keys = source_keys.permute(key_permutation)
    heads, product_keys, _, dim_key = keys.shape
    query = source_query.unflatten(0, (product_keys, heads, dim_key)).transpose(0, 1)
    if reverse_sets:
        keys, query = keys.flip(1), query.flip(1)
    state_dict["router.keys"] = _create_parameter(source_keys, keys.flatten(1, 2))
    state_dict["router.query.weight"] = _create_parameter(source_query, query.flatten(0, 2))


def _create_parameter(source: Tensor, values: Tensor) -> nn.Parameter:
    """Return a contiguous copy of `values` as a parameter with the `requires_grad` of `source`."""
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format), source.requires_grad)


def _load_converted_weights(layer: nn.Module, source_state_dict: StateDict) -> None:
    """Assign the weights of `source_state_dict` to `layer`, which is on the meta device."""
    if "norm.gamma" in source_state_dict:
        gamma = source_state_dict.pop("norm.gamma")
        source_state_dict["norm.weight"] = _create_parameter(gamma, gamma + 1)
    table_keys = {f"{name}.weight" for name, module in layer.named_children() if isinstance(module, Table)}
    state_dict = {}
    for source_name, value in source_state_dict.items():
        module_name, _, parameter_name = source_name.rpartition(".")
        name = f"{MODULE_NAMES.get(module_name, module_name)}.{parameter_name}"
        state_dict[name] = value.detach().contiguous() if name in table_keys else value.detach().clone()
        state_dict[name].requires_grad_(value.requires_grad)

    actual_shapes, expected_shapes = (
        {name: list(value.shape) for name, value in tensors.items()}
        for tensors in (state_dict, drop_settings(layer.state_dict()))
    )
    for name in sorted(actual_shapes.keys() | expected_shapes.keys()):
        actual, expected = actual_shapes.get(name, "no tensor"), expected_shapes.get(name, "no tensor")
        if actual != expected:
            raise ValueError(
                f"the state dict has {actual} for {name}, expected {expected}: "
                "pass the arguments that the layer was built with"
            )
    layer.load_state_dict(state_dict, assign=True)
    for name, param in layer.named_parameters():
        param.requires_grad_(state_dict[name].requires_grad)
    _merge_tied_tables(layer)


def _merge_tied_tables(model: nn.Module) -> None:
    """Make tables that share a storage one `Table`, so that they share one gradient."""
    tables_by_storage: dict[Any, Table] = {}
    for name, table in get_named_tables(model).items():
        if not table.weight.is_meta:
            storage_key = table.weight.data_ptr(), table.weight.shape
            model.set_submodule(
                name.removesuffix(".weight"), tables_by_storage.setdefault(storage_key, table)
            )
