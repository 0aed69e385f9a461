"""State dict records of the settings that change what a module computes from its weights."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from peerage.utils.torch_compat import is_fake

type Settings = dict[str, bool | int | float | str | None]

SETTINGS_KEY = "_extra_state"  # The key under which PyTorch stores the result of `get_extra_state`.

# A distributed checkpoint loads in place, so records are padded to give different settings the same shape.
_RECORD_ALIGNMENT = 512
# The wrappers of `torch.compile` and activation checkpointing do not change what a module computes.
_WRAPPER_CLASSES = "OptimizedModule", "CheckpointWrapper"


class ModuleWithSettings(nn.Module):
    """A module whose state dict records `get_settings()`, and which rejects one with other settings.

    The record is JSON with one byte in each fp32 element, so safetensors can store it, and casting or
    averaging whole state dicts preserves it. A state dict without a record loads unchecked.
    """

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_check_settings_before_load)

    def get_settings(self) -> Settings:
        """Return the settings that change the module's function, by their constructor argument names."""
        return {}

    def get_extra_state(self) -> Tensor:
        record = json.dumps(self.get_settings(), default=lambda number: number.item()).encode()
        record += b" " * (-len(record) % _RECORD_ALIGNMENT)
        return torch.tensor(list(record), dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        _check_settings(self, state, SETTINGS_KEY)


def describe_activation(activation: Any) -> Settings:
    """Return the class names of an activation and its submodules, and their constructor arguments."""
    if not isinstance(activation, nn.Module):
        return {"activation": getattr(activation, "__name__", type(activation).__name__)}
    modules = [module for module in activation.modules() if type(module).__name__ not in _WRAPPER_CLASSES]
    settings: Settings = {"activation": " ".join(type(module).__name__ for module in modules)}
    for index, module in enumerate(modules):
        prefix = f"activation.{index}" if index else "activation"
        argument_names = inspect.signature(type(module)).parameters.keys() - {"inplace"}
        for name, value in vars(module).items():
            if inspect.isroutine(value) and name != "forward" and not name.startswith("_"):
                settings[f"{prefix}.{name}"] = value.__name__
            elif name in argument_names and isinstance(value, int | float | str):
                settings[f"{prefix}.{name}"] = value
    return settings


def drop_settings[Value](state_dict: Mapping[str, Value]) -> dict[str, Value]:
    """Return a state dict without its settings records."""
    return {key: value for key, value in state_dict.items() if key.rpartition(".")[2] != SETTINGS_KEY}


def _check_settings_before_load(root: ModuleWithSettings, state_dict: Any, prefix: str, *args: Any) -> None:
    # The submodules are checked here too, so that a mismatch raises before any weight is overwritten.
    for path, module in root.named_modules():
        key = f"{prefix}{path}{'.' * bool(path)}{SETTINGS_KEY}"
        if isinstance(module, ModuleWithSettings) and key in state_dict:
            _check_settings(module, state_dict[key], key)
    state_dict.setdefault(prefix + SETTINGS_KEY, root.get_extra_state())


def _check_settings(module: ModuleWithSettings, record: Tensor, key: str) -> None:
    if record.is_meta or is_fake(record):
        return
    try:
        saved = dict(json.loads(bytes(map(round, record.tolist()))))
    except (ValueError, TypeError, OverflowError) as error:
        raise RuntimeError(f"{key} is not a valid settings record: remove it from the state dict") from error
    current = module.get_settings()
    if mismatched_names := [name for name in current if saved.get(name, current[name]) != current[name]]:
        saved_text, current_text = (
            ", ".join(f"{name}={settings[name]!r}" for name in mismatched_names)
            for settings in (saved, current)
        )
        raise RuntimeError(
            f"the state dict was saved with {saved_text}, but this {type(module).__name__} has "
            f"{current_text}: build the module with the saved settings, or remove {key!r} from the state "
            "dict to use the weights with other settings"
        )
