"""Reading and writing `graft.json` and `graft.safetensors`."""

import dataclasses
from typing import Any

from torch import nn

from peerage.hf.attachment import (
    get_devices_and_dtypes,
    get_graft_config,
    get_grafts,
    get_sites,
    unwrap_model,
)
from peerage.hf.fingerprint import BaseModelFingerprint
from peerage.hf.layer import GraftConfig, build_meta_grafts
from peerage.hf.sites import remove_peft_prefix
from peerage.runs.checkpoint import map_weights, restore_checkpoint, save_checkpoint
from peerage.runs.directories import GraftDirectory
from peerage.serialization.config_file import read_config_file, write_config_file
from peerage.tables import QuantizedTable, Table, get_named_tables, offload_tables
from peerage.utils.collectives import is_main_process


def is_graft_writer(model: nn.Module) -> bool:
    """Return whether this process writes the files. With sharded tables, the other ranks only send shards."""
    return is_main_process() or not _has_sharded_tables(model)


def _has_sharded_tables(model: nn.Module) -> bool:
    return any(table.is_sharded for table in get_named_tables(get_grafts(model)).values())


def write_graft_files(model: nn.Module, directory: GraftDirectory) -> None:
    save_checkpoint(directory.weights_path, get_grafts(model), single_process=not _has_sharded_tables(model))
    if is_graft_writer(model):
        write_graft_config(model, directory)


def write_graft_config(model: nn.Module, directory: GraftDirectory) -> None:
    fingerprint = dataclasses.asdict(BaseModelFingerprint.from_model(unwrap_model(model)))
    write_config_file(directory.config_path, {**get_graft_config(model).to_dict(), "base": fingerprint})


def read_graft_config(directory: GraftDirectory) -> tuple[GraftConfig, BaseModelFingerprint]:
    def build_config(base: dict[str, Any], **values: Any) -> tuple[GraftConfig, BaseModelFingerprint]:
        return GraftConfig(**values), BaseModelFingerprint(**base)

    return read_config_file(directory.config_path, build_config, "a graft's configuration")


def check_base_model(model: Any, directory: GraftDirectory) -> GraftConfig:
    """Return the directory's config. Raise unless its graft was made for the transformers model `model`."""
    config, fingerprint = read_graft_config(directory)
    names = [remove_peft_prefix(name) for site in config.sites for name in site]
    if difference := fingerprint.describe_difference(model, tuple(names) if config.replace else ()):
        saved_name, name = (
            fingerprint.name or "another model",
            model.name_or_path or f"this {type(model).__name__}",
        )
        saved_name = "other weights" if saved_name == name else saved_name
        raise ValueError(f"{directory.path}: was made for {saved_name}, not for {name}: {difference}")
    return config


def map_grafts(
    model: Any, config: GraftConfig, directory: GraftDirectory, offload: bool = False
) -> nn.ModuleList:
    """Return the saved grafts, on the devices and in the dtypes of their sites in `model`."""
    grafts, devices_and_dtypes = build_meta_grafts(config), get_devices_and_dtypes(model, config)
    map_weights(
        directory.weights_path, offload_tables(grafts) if offload else grafts, devices_and_dtypes[0][0]
    )
    for graft, (device, dtype) in zip(grafts, devices_and_dtypes, strict=True):
        for module in graft.to(device).modules():
            if not isinstance(module, Table):  # Casting a table would end its memory mapping.
                for tensor in *module.parameters(recurse=False), *module.buffers(recurse=False):
                    tensor.data = tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data
    return grafts


def restore_grafts(model: Any, directory: GraftDirectory) -> None:
    """Load a saved graft into the model's existing one, so that an optimizer keeps its parameters."""
    config, current = check_base_model(model, directory), get_graft_config(model)
    is_same_graft = get_sites(model, config) == get_sites(model, current) and current == dataclasses.replace(
        config, sites=current.sites, freeze_base=current.freeze_base
    )
    if not is_same_graft:
        raise ValueError(
            f"this {type(model).__name__} already has a graft that differs from {directory.path}"
        )
    grafts, saved_grafts = get_grafts(model), build_meta_grafts(config)
    map_weights(directory.weights_path, saved_grafts)
    modules = *grafts.modules(), *saved_grafts.modules()
    # Quantized and meta-device weights cannot be copied in place, and no optimizer holds them.
    if any(isinstance(m, QuantizedTable) for m in modules) or any(p.is_meta for p in grafts.parameters()):
        offload = any(table.is_offloaded for table in get_named_tables(grafts).values())
        for graft, saved in zip(grafts, map_grafts(model, config, directory, offload), strict=True):
            graft.experts, graft.gain = saved.train(graft.training).experts, saved.gain
    else:
        restore_checkpoint(directory.weights_path, grafts, None)
