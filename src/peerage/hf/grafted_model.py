"""The behavior that a grafted model adds to its original class. `registry` creates the subclasses."""

import functools
import json
import re
from contextvars import copy_context
from pathlib import Path
from typing import Any

import torch

from peerage.hf import adapters
from peerage.hf.attachment import (
    attach_grafts,
    configure_generation,
    freeze_base_parameters,
    get_devices_and_dtypes,
    get_graft_config,
    get_graft_names,
    get_sites,
    is_grafted,
)
from peerage.hf.construction import BaseName, allow_original_classes, mark_base_name
from peerage.hf.grafted_config import LoadingSource, loading_source
from peerage.hf.hub_files import write_model_card
from peerage.hf.layer import Graft, build_grafts
from peerage.hf.pretrained import ExpertsModelMixin, initialize_missing_weights
from peerage.layers.settings import SETTINGS_KEY
from peerage.runs.directories import GraftDirectory
from peerage.serialization.tensor_file import TensorFile


class GraftedModelMixin(ExpertsModelMixin):
    """Builds the grafts that the config records, so that every way of constructing the model has them."""

    def __init__(self, config: Any, *args: Any, **options: Any) -> None:
        with allow_original_classes():
            super().__init__(config, *args, **options)
        if not is_grafted(self):
            return
        graft_config = get_graft_config(self)
        # A task head may have built its backbone, with the grafts, through `AutoModel`.
        if not any(isinstance(module, Graft) for module in self.modules()):
            grafts = build_grafts(
                graft_config, get_devices_and_dtypes(self, graft_config), _find_table_dtype(config)
            )
            attach_grafts(self, graft_config, grafts)
        configure_generation(self)
        if graft_config.freeze_base:
            freeze_base_parameters(self)

        missing_patterns, unexpected_patterns = {f"{SETTINGS_KEY}$"}, set()
        # The checkpoint of an adapter's base model lacks the graft, which comes with the adapter.
        if (source := loading_source.get()) and source.has_adapter:
            missing_patterns |= {rf"^{re.escape(name)}\." for name in get_graft_names(self, graft_config)}
            replaced_names = (name for site in get_sites(self, graft_config) for name in site)
            unexpected_patterns = {
                rf"^{re.escape(name)}\." for name in replaced_names if graft_config.replace
            }
        self._keys_to_ignore_on_load_missing |= missing_patterns
        self._keys_to_ignore_on_load_unexpected |= unexpected_patterns

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        name, output_loading_info = pretrained_model_name_or_path, options.pop("output_loading_info", False)
        hub_options = {key: options[key] for key in adapters.HUB_OPTIONS if key in options}
        if base_name := name is not None and adapters.find_adapter_base(name, options):
            options["config"] = options.get("config") or cls.config_class.from_pretrained(name, **hub_options)
            if getattr(options["config"], "graft", None) and not adapters.find_graft(name, options):
                raise FileNotFoundError(f"{name}: config.json records a graft, but graft.json is missing")
            adapter_options: Any = {
                key: options.pop(key) for key in ("revision", "subfolder") if key in options
            }
            adapter_options |= (options.get("adapter_kwargs") or {}) | {"_adapter_model_path": name}
            name, options["adapter_kwargs"] = base_name, adapter_options
        load = functools.partial(super().from_pretrained, name, *args, output_loading_info=True, **options)
        context = copy_context()
        context.run(loading_source.set, LoadingSource(name, hub_options, has_adapter=bool(base_name)))
        model, loading_info = context.run(load)
        if is_grafted(model) and get_graft_config(model).freeze_base:  # Loading made every weight trainable.
            freeze_base_parameters(model, except_names=loading_info["missing_keys"])
        if base_name and is_grafted(model):
            mark_base_name(model)
        return (model, loading_info) if output_loading_info else model

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.config.name_or_path, BaseName):  # A copy's name must refer to the copy.
            mark_base_name(self)

    def initialize_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, Graft):
                initialize_missing_weights(module)
        super().initialize_weights()

    def load_adapter(
        self, peft_model_id: Any = None, adapter_name: str | None = None, *args: Any, **options: Any
    ) -> Any:
        if not is_grafted(self) or peft_model_id is None:
            return super().load_adapter(peft_model_id, adapter_name, *args, **options)
        source, adapter_options = loading_source.get(), options.get("adapter_kwargs") or {}
        hub_options = (source.hub_options if source else {}) | options | adapter_options
        with adapters.open_adapter(self, peft_model_id, adapter_name or "default", hub_options) as directory:
            if directory:
                options["adapter_kwargs"] = adapter_options | {"subfolder": ""}
            return super().load_adapter(directory or peft_model_id, adapter_name, *args, **options)

    def record_table_dtype(self, dtype: torch.dtype) -> None:
        # With no entry of its own, a table follows the `dtype` argument of `from_pretrained`.
        self.config.graft["table_dtype"] = None if dtype == self.dtype else str(dtype).removeprefix("torch.")

    def write_files(self, directory: Path, is_main_process: bool, *args: Any, **options: Any) -> None:
        if options.get("push_to_hub") and is_grafted(self) and hasattr(self, "peft_config"):
            raise ValueError("push_to_hub=True would upload the adapter without its graft: call push_to_hub")
        super().write_files(directory, is_main_process, *args, **options)
        if is_grafted(self) and GraftDirectory(directory).has_adapter():
            adapters.write_graft_beside_adapter(self, directory, is_main_process)

    def write_model_card(self, directory: Path) -> None:
        if is_grafted(self):
            title = f"{self.config.model_type} with peerage experts"
            write_model_card(directory, title, describe_grafts(self), self.name_or_path)


def describe_grafts(model: Any) -> str:
    config = get_graft_config(model)
    if config.subjects is not None:
        return (
            f"It has {config.num_experts:,} experts for facts about {config.subjects.subject_count:,} "
            "subject(s). Text that mentions none of them gets the base model's output."
        )
    return (
        f"It has {config.layer.upper()} layers of {config.num_experts:,} experts "
        f"{'in place of' if config.replace else 'beside'} {len(config.sites)} FFN(s). "
        f"A token uses {config.experts_per_token} experts in each layer."
    )


def _find_table_dtype(config: Any) -> torch.dtype | None:
    if "table_dtype" in config.graft:
        return config.graft["table_dtype"] and getattr(torch, config.graft["table_dtype"])
    # Format version 2 did not record it, so read it from the checkpoint.
    if (source := loading_source.get()) is None or source.name is None:
        return None
    file_name, key_pattern = "model.safetensors", re.compile(r"peerage_0\.experts\.(up|values)\.weight$")
    if index := adapters.find_file(source.name, f"{file_name}.index.json", source.hub_options):
        weight_map = json.loads(index.read_bytes())["weight_map"]
        file_name = next((file for key, file in weight_map.items() if key_pattern.search(key)), file_name)
    path = adapters.find_file(source.name, file_name, source.hub_options)
    tensors = TensorFile(path).tensors if path else {}
    return next((tensor.dtype for key, tensor in tensors.items() if key_pattern.search(key)), None)
