"""Adding the grafts that a model's config describes to its modules, and finding them again."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from peerage.hf.hooks import GraftHook
from peerage.hf.layer import Graft, GraftConfig
from peerage.hf.pretrained import declare_shared_tables, keep_padding_mask, mark_initialized
from peerage.hf.sites import Site, get_device_and_dtype, get_parent_name, resolve_site
from peerage.hf.trackers import AttentionMaskTracker, TokenTracker


def unwrap_model(model: nn.Module) -> Any:
    """Return the transformers model inside a peft, compiled or distributed wrapper, or `model` itself."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be a transformers model, not a {type(model).__name__}")


def is_grafted(model: nn.Module) -> bool:
    return getattr(unwrap_model(model).config, "graft", None) is not None


def get_graft_config(model: nn.Module) -> GraftConfig:
    if not is_grafted(model):
        raise ValueError(f"this {type(model).__name__} has no graft")
    values = unwrap_model(model).config.graft
    return GraftConfig(**{name: value for name, value in values.items() if name != "table_dtype"})


def get_sites(model: Any, config: GraftConfig) -> list[Site]:
    return [resolve_site(model, site) for site in config.sites]


def get_devices_and_dtypes(model: Any, config: GraftConfig) -> list[tuple[torch.device, torch.dtype]]:
    return [get_device_and_dtype(model, site) for site in get_sites(model, config)]


def get_graft_names(model: Any, config: GraftConfig) -> list[str]:
    """Return the grafts' module names: that of the FFN they replace, or else `peerage_N` beside it."""
    return [
        site[1] if config.replace else f"{get_parent_name(model, site)}.peerage_{index}".lstrip(".")
        for index, site in enumerate(get_sites(model, config))
    ]


def get_grafts(model: nn.Module) -> nn.ModuleList:
    """Return the grafts that run. Under peft's `modules_to_save`, those are the adapter's copies."""
    model, grafts = unwrap_model(model), nn.ModuleList()
    for name in get_graft_names(model, get_graft_config(model)):
        module = model.get_submodule(name)
        if not isinstance(module, Graft):
            adapters = [] if module.disable_adapters else module.active_adapters
            has_copy = adapters and adapters[0] in module.modules_to_save
            module = module.modules_to_save[adapters[0]] if has_copy else module.original_module
        grafts.append(module)
    return grafts


def attach_grafts(model: Any, config: GraftConfig, grafts: nn.ModuleList) -> None:
    """Make `grafts` submodules of a transformers model, and have its blocks call them."""
    sites, names = get_sites(model, config), get_graft_names(model, config)
    if not any(param.is_meta for param in grafts.parameters()):
        mark_initialized(grafts)
    first_graft: Any = grafts[0]
    tracker = (
        TokenTracker(model, first_graft.experts.token_context, config.separator_token_ids)
        if config.reads_tokens
        else AttentionMaskTracker(model)
    )
    for site, name, graft in zip(sites, names, grafts, strict=True):
        parent_name = get_parent_name(model, site)
        parent = model.get_submodule(parent_name)
        if config.replace and site[0] != site[1]:
            model.set_submodule(site[0], nn.Identity().train(parent.training))
        model.set_submodule(name, graft.train(parent.training))
        first, last, name = (full_name.removeprefix(parent_name).lstrip(".") for full_name in (*site, name))
        GraftHook(parent, first, last, name, tracker)
    declare_shared_tables(model)


def configure_generation(model: Any) -> None:
    """Adapt `generate` with a static cache to a graft that routes on tokens."""
    if model.can_generate() and get_graft_config(model).reads_tokens:
        model.create_masks_for_generate = keep_padding_mask
        model.generation_config.disable_compile = True  # The mask and the token history grow at each step.


def get_base_parameters(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    """Return the parameters that belong to neither a graft nor a peft adapter, by their original names."""
    children = dict(module.named_children())
    for name in "base_layer", "original_module":  # The attributes of peft's wrappers.
        if name in children:
            return get_base_parameters(children[name], prefix)
    if isinstance(module, Graft):
        return {}
    parameters = dict(module.named_parameters(prefix.removesuffix("."), recurse=False))
    for name, child in children.items():
        parameters |= get_base_parameters(child, f"{prefix}{name}.")
    return parameters


def freeze_base_parameters(model: nn.Module, except_names: Container[str] = ()) -> None:
    for name, param in get_base_parameters(model).items():
        if name not in except_names:
            param.requires_grad = False
