"""Locating the FFNs of a transformers model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

# The names of an FFN's first and last module. A graft takes the first's input and adds to the last's output.
type Site = tuple[str, str]

_MLP = "mlp", "mlp"
_FFN_MODULES: dict[str, Site] = {
    **dict.fromkeys(("gpt2", "gpt_neox", "llama", "mistral", "smollm3"), _MLP),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), _MLP),
    "opt": ("fc1", "fc2"),
}


def find_sites(model: Any, blocks: Sequence[int] | None, modules: Sequence[str | Site] | None) -> list[Site]:
    """Return the sites of the FFNs that `graft` was given by block index or by module name."""
    if modules is not None:
        if blocks is not None or isinstance(modules, str) or not modules:
            raise ValueError("modules must be a list of one or more names, given instead of blocks")
        sites = [(name, name) if isinstance(name, str) else (name[0], name[1]) for name in modules]
        return list(dict.fromkeys(resolve_site(model, site) for site in sites))

    model_type = model.config.model_type
    if model_type not in _FFN_MODULES:
        raise ValueError(
            f"unsupported {model_type=} (supported: {', '.join(_FFN_MODULES)}): pass the names of its FFNs, "
            "from model.named_modules(), as modules=[...] (--modules)"
        )
    first, last = _FFN_MODULES[model_type]
    prefixes = [name.removesuffix(first) for name, _ in model.named_modules() if name.endswith(f".{first}")]
    blocks = [len(prefixes) // 4] if blocks is None else blocks
    if not blocks or not all(0 <= block < len(prefixes) for block in blocks):
        raise ValueError(f"{blocks=} must be from 0 to {len(prefixes) - 1}")
    return [(prefixes[block] + first, prefixes[block] + last) for block in sorted(set(blocks))]


def resolve_site(model: Any, site: Site) -> Site:
    """Return a site's names in `model`, which may have another task head than the model it was named in."""
    return _resolve_name(model, site[0]), _resolve_name(model, site[1])


def remove_peft_prefix(name: str) -> str:
    return name.removeprefix("base_model.model.")


def _resolve_name(model: Any, name: str) -> str:
    prefix, unwrapped_name = f"{model.base_model_prefix}.", remove_peft_prefix(name)
    for candidate in unwrapped_name, unwrapped_name.removeprefix(prefix), prefix + unwrapped_name:
        try:
            module = model.get_submodule(candidate)
        except AttributeError:
            continue
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise ValueError(f"{name!r} is a container that is never called: name an FFN inside it")
        if candidate:
            return candidate
    raise ValueError(f"this {type(model).__name__} has no module {name!r}: see model.named_modules()")


def get_parent_name(model: nn.Module, site: Site) -> str:
    """Return the name of the nearest ancestor of a site that can take a new child without calling it."""
    name = site[0].rpartition(".")[0]
    while isinstance(model.get_submodule(name), nn.Sequential | nn.ModuleList) or (
        name and not site[1].startswith(f"{name}.")
    ):
        if not name:
            raise ValueError(f"every ancestor of {site[0]!r} is a container, so none can hold a graft")
        name = name.rpartition(".")[0]
    return name


def get_device_and_dtype(model: nn.Module, site: Site) -> tuple[torch.device, torch.dtype]:
    """Return the device and dtype that a site computes in. In a quantized model, use the norms' weights."""
    modules = (
        *model.get_submodule(site[0]).modules(),
        *model.get_submodule(get_parent_name(model, site)).modules(),
    )
    module, param = next(
        (module, param)
        for module in modules
        for param in module.parameters(recurse=False)
        if param.is_floating_point() and param.element_size() > 1
    )
    # accelerate keeps an offloaded weight on the meta device, and its hook knows where it runs.
    execution_device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    if param.is_meta and execution_device is not None:
        return torch.device(execution_device), param.dtype
    return param.device, param.dtype
