"""Checks that reject a state dict from which PyTorch would silently load wrong values into a table."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

SHARDED_SAVE_ADVICE = (
    "call torch.distributed.checkpoint.save on every rank, or gather the full tables on every rank with "
    "torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
    "options=StateDictOptions(full_state_dict=True))"
)

# The running `load_state_dict` call of each thread, and the key and value that it loaded into each target.
_current_load = threading.local()


def check_loaded_weight(
    table: nn.Module, state_dict: Mapping[str, Any], prefix: str, local_metadata: Any, *args: Any
) -> None:
    """Validate the entries of `state_dict` for `table`. This is a `load_state_dict` pre-hook."""
    # The last argument is the list of error messages, which all hooks of one call share.
    if getattr(_current_load, "call", None) is not args[-1]:
        _current_load.call, _current_load.values = args[-1], {}
    for name, param in table.named_parameters():
        if isinstance(saved := state_dict.get(key := prefix + name), Tensor):
            _check_quantization(key, saved, param)
            _check_shard(key, saved, param)
            # Sharing is by module or by parameter. With `assign=True`, only the module stays the same.
            _check_shared_table(key, saved, (id(table), name))
            if not local_metadata.get("assign_to_params_buffers"):
                _check_shared_table(key, saved, id(param))


def _check_quantization(key: str, saved: Tensor, weight: Tensor) -> None:
    if saved.dtype != weight.dtype and not (saved.is_floating_point() and weight.is_floating_point()):
        raise RuntimeError(
            f"{key} has dtype {saved.dtype} in the state dict, but {weight.dtype} in the model: "
            "quantize both to the same number of bits"
        )


def _check_shard(key: str, saved: Tensor, weight: Tensor) -> None:
    saved_shard, local_shard = _describe_shard(saved), _describe_shard(weight)
    if saved_shard and saved_shard != local_shard:
        raise RuntimeError(
            f"{key} holds only {saved_shard} of a sharded table, but this rank needs "
            f"{local_shard or 'the full table'}: to save a sharded model, {SHARDED_SAVE_ADVICE}"
        )


def _describe_shard(tensor: Any) -> str:
    """Describe which part of a DTensor is stored locally. The result is empty for an unsharded tensor."""
    # An unpickled mesh has the coordinate of the rank that pickled it.
    return " and ".join(
        f"shard {tensor.device_mesh.get_coordinate()[dim] + 1} of {tensor.device_mesh.size(dim)}"
        for dim, placement in enumerate(getattr(tensor, "placements", ()))
        if placement.is_shard() and tensor.device_mesh.size(dim) > 1
    )


def _check_shared_table(key: str, saved: Tensor, target: object) -> None:
    first_key, first_reference = _current_load.values.setdefault(target, (key, weakref.ref(saved)))
    first_saved = first_reference()
    if first_key != key and first_saved is not None and not _has_equal_values(first_saved, saved):
        raise RuntimeError(
            f"{first_key} and {key} differ in the state dict, but are one table in this model: "
            "build the model without share_tables_with or share_tables"
        )


def _has_equal_values(first: Tensor, second: Tensor) -> bool:
    if first.is_meta or second.is_meta or first.shape != second.shape:
        return True  # PyTorch reports these itself.
    # NaN differs from itself, so the second comparison runs only after a mismatch.
    return torch.equal(first, second) or bool(((first == second) | first.isnan() & second.isnan()).all())
