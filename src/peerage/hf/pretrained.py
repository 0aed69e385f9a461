"""What grafted models and exported runs share as transformers models: saving, tying and initializing."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from peerage.hf.hub_files import write_loader
from peerage.layers.settings import SETTINGS_KEY, ModuleWithSettings
from peerage.tables import get_named_tables

_WEIGHT_FILE_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
)

# The mixins precede a transformers class in each subclass, and use its attributes.
_Mixin: Any = object


class ExpertsConfigMixin(_Mixin):
    """A config whose `auto_map` points to the installed peerage package."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, which prevents transformers from copying this source file on save."""

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        super().to_json_file(json_file_path, use_diff)
        if Path(json_file_path).name == "config.json":
            write_loader(Path(json_file_path).parent)


class ExpertsModelMixin(_Mixin):
    """A model with tables."""

    all_tied_weights_keys: dict[str, str]
    _keys_to_ignore_on_save: Any

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, which prevents transformers from copying this source file on save."""

    def record_table_dtype(self, dtype: torch.dtype) -> None:
        """Store the tables' dtype in the config. `peerage.quantize` or a cast may have changed it."""
        raise NotImplementedError

    def write_model_card(self, directory: Path) -> None:
        raise NotImplementedError

    def write_files(self, directory: Path, is_main_process: bool, *args: Any, **options: Any) -> None:
        """Write what `save_pretrained` saves into `directory`."""
        super().save_pretrained(directory, is_main_process, *args, **options)

    def mark_tied_weights_as_initialized(self, loading_info: Any) -> None:
        """Exclude shared tables, which are one module: marking the second name would mark the first too."""
        tied_names, tables = self.all_tied_weights_keys, get_named_tables(self)
        self.all_tied_weights_keys = {name: tied_names[name] for name in tied_names.keys() - tables.keys()}
        try:
            super().mark_tied_weights_as_initialized(loading_info)
        finally:
            self.all_tied_weights_keys = tied_names

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **options: Any
    ) -> None:
        """Save as transformers does, with a model card. A failure leaves an earlier save intact."""
        if tables := list(get_named_tables(self).values()):
            self.record_table_dtype(tables[0].weight.dtype)
            declare_shared_tables(self)
        for table in tables:
            _expose_offloaded_weights(table)
        # config.json has the settings, and accelerate loads only parameters and buffers.
        modules = self.named_modules(remove_duplicate=False)
        names = (name for name, module in modules if isinstance(module, ModuleWithSettings))
        self._keys_to_ignore_on_save |= {f"{name}.{SETTINGS_KEY}" for name in names}
        directory = Path(save_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if options.get("push_to_hub") or options.get("distributed_checkpoint"):  # These need the final path.
            if is_main_process:
                self.write_model_card(directory)
            self.write_files(directory, is_main_process, *args, **options)
            return
        with tempfile.TemporaryDirectory(".partial", dir=directory) as staging_directory:
            self.write_files(Path(staging_directory), is_main_process, *args, **options)
            # The config moves first, so that weights with experts are never stored with the base's config.
            staged = sorted(Path(staging_directory).iterdir(), key=lambda path: path.name != "config.json")
            written = {path.replace(directory / path.name) for path in staged}
        old_weights = {path for pattern in _WEIGHT_FILE_PATTERNS for path in directory.glob(pattern)}
        if old_weights & written:  # transformers would prefer a stale single file to new shards.
            for path in old_weights - written:
                path.unlink()
        if written:
            self.write_model_card(directory)


def keep_padding_mask(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
    """A `create_masks_for_generate` that keeps the 2-D mask, which the default expands for a static cache."""
    return attention_mask


def declare_shared_tables(model: Any) -> None:
    """Declare shared tables as tied weights, so that transformers saves and loads one copy."""
    first_names: dict[nn.Module, str] = {}
    for name, table in get_named_tables(model).items():
        if (first_name := first_names.setdefault(table, name)) != name:
            model.all_tied_weights_keys[name] = first_name
            layer_name, table_name, _ = name.rsplit(".", 2)
            layer = model.get_submodule(layer_name)
            # Declared on the layer, the tie does not depend on `tie_word_embeddings` or on the task head.
            layer._tied_weights_keys = getattr(layer, "_tied_weights_keys", {}) | {
                f"{table_name}.weight": first_name
            }


def _expose_offloaded_weights(table: nn.Module) -> None:
    """accelerate chains a hook for each name of a shared table, but transformers expects a single one."""
    chain: Any = getattr(table, "_hf_hook", None)
    first_hook = chain
    while hasattr(first_hook, "hooks"):
        first_hook = first_hook.hooks[0]
    if first_hook is not chain:
        chain.weights_map = first_hook.weights_map


def mark_initialized(module: nn.Module) -> None:
    """Make `init_weights` leave `module` unchanged, as it does every module of a constructed model."""
    for submodule in module.modules():
        submodule._is_hf_initialized = True  # type: ignore[assignment]


@torch.no_grad()
def initialize_missing_weights(root: nn.Module) -> None:
    """Call `reset_parameters` for the weights under `root` that are neither loaded nor initialized."""

    def is_initialized(owner: Any) -> bool:
        return getattr(owner, "_is_hf_initialized", False)

    for module in root.modules():
        tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
        if is_initialized(module) or all(map(is_initialized, tensors)):
            continue
        # `reset_parameters` may also reset loaded tensors of this module and of its submodules.
        loaded = [(t, t.clone()) for t in (*module.parameters(), *module.buffers()) if is_initialized(t)]
        module.reset_parameters()  # type: ignore[operator]
        for tensor, value in loaded:
            tensor.copy_(value)
    mark_initialized(root)
