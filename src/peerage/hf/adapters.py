"""Saving and loading a graft together with a peft adapter, whose files omit everything but the adapter.

The directory then holds the adapter's files, the graft's files and the grafted config. As with any
adapter, it names its base model and does not contain it.
"""

import functools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import cached_file

from peerage.hf.adapter_weights import (
    ADAPTER_WEIGHTS_NAME,
    GRAFTED_ADAPTER_WEIGHTS_NAME,
    is_placeholder,
    replace_weights_with_placeholder,
    stage_standard_adapter,
)
from peerage.hf.attachment import unwrap_model
from peerage.hf.graft_files import is_graft_writer, restore_grafts, write_graft_files
from peerage.hf.grafted_config import STORED_MODEL_TYPE, GraftedConfigMixin
from peerage.runs.directories import ADAPTER_CONFIG_NAME, GraftDirectory
from peerage.utils.files import write_text_atomically

HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"

GRAFT_MARKER = "peerage_graft"


def find_file(name: Any, file_name: str, options: dict[str, Any]) -> Path | None:
    """Return the local path of a file in a directory or a Hub repository, or None if there is none."""
    hub_options = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
    try:
        path = cached_file(os.fspath(name), file_name, **hub_options)
    except OSError:
        return None
    return None if path is None else Path(path)


def _require_file(name: Any, file_name: str, options: dict[str, Any]) -> Path:
    if path := find_file(name, file_name, options):
        return path
    raise FileNotFoundError(f"{name}: {file_name} is missing")


def _has_model_weights(name: Any, options: dict[str, Any]) -> bool:
    return any(
        find_file(name, file, options) for file in ("model.safetensors", "model.safetensors.index.json")
    )


def find_graft(name: Any, options: dict[str, Any]) -> GraftDirectory | None:
    """Return the local directory with the graft's two files, or None if `name` has neither."""
    config_path, weights_path = (
        find_file(name, f"graft.{kind}", options) for kind in ("json", "safetensors")
    )
    if bool(config_path) != bool(weights_path):
        raise FileNotFoundError(f"{name}: graft.{'safetensors' if config_path else 'json'} is missing")
    return GraftDirectory(config_path.parent) if config_path else None


def find_adapter_base(name: Any, options: dict[str, Any]) -> str | None:
    """Return the base model's name if `name` holds an adapter with a graft, and no model weights."""
    if not (adapter_config := find_file(name, ADAPTER_CONFIG_NAME, options)):
        return None
    if _has_model_weights(name, options):
        return None
    if base_name := json.loads(adapter_config.read_bytes()).get("base_model_name_or_path"):
        return base_name
    raise ValueError(
        f"{adapter_config}: names no base model, so build that model and call "
        "peerage.hf.load_graft(base, directory).load_adapter(directory)"
    )


def write_graft_beside_adapter(model: nn.Module, directory: Path, is_main_process: bool) -> None:
    if is_main_process:
        replace_weights_with_placeholder(directory)
        _mark_adapter_config(directory / ADAPTER_CONFIG_NAME)
    if is_main_process or not is_graft_writer(model):  # A rank with a shard must send it.
        write_graft_files(model, GraftDirectory(directory))
    if is_main_process:
        unwrap_model(model).config.save_pretrained(directory)


def _mark_adapter_config(path: Path) -> None:
    """Record that the adapter has a graft in `auto_mapping`, the only free-form field that peft keeps."""
    if path.exists():
        values = json.loads(path.read_bytes())
        values["auto_mapping"] = (values.get("auto_mapping") or {}) | {GRAFT_MARKER: True}
        write_text_atomically(path, json.dumps(values, indent=2, sort_keys=True))


@contextmanager
def open_adapter(model: Any, name: Any, adapter_name: str, options: dict[str, Any]) -> Iterator[str | None]:
    """Load the graft that was saved with an adapter. Yield a directory to load in place of `name`, if needed.

    The current graft is kept if other adapters depend on it. Reloading the active adapter, as `Trainer` does
    to resume, always loads its graft.
    """
    weights_path = find_file(name, ADAPTER_WEIGHTS_NAME, options)
    has_placeholder = weights_path is not None and is_placeholder(weights_path)
    has_other_adapters = set(getattr(model, "peft_config", ())) - {adapter_name}
    may_replace_graft = not has_other_adapters or adapter_name == getattr(model, "active_adapter", None)
    if may_replace_graft and (directory := find_graft(name, options)):
        if weights_path and not has_placeholder:
            _check_graft_not_stale(name, options)
        restore_grafts(unwrap_model(model), directory)
    if not has_placeholder:
        yield None
        return
    paths = (
        _require_file(name, file, options) for file in (ADAPTER_CONFIG_NAME, GRAFTED_ADAPTER_WEIGHTS_NAME)
    )
    with stage_standard_adapter(*paths) as staged_directory:
        yield staged_directory


def _check_graft_not_stale(name: Any, options: dict[str, Any]) -> None:
    """Raise if an ordinary adapter overwrote one with a graft. Format version 2 wrote no config.json."""
    config_path = find_file(name, "config.json", options)
    if config_path is None or _has_model_weights(name, options):
        return
    if json.loads(config_path.read_bytes()).get("model_type") == STORED_MODEL_TYPE:
        raise ValueError(
            f"{name}: its adapter was saved without a graft, over one that had a graft: "
            "remove the stale config.json and graft* files"
        )


class _GraftedPeftMixin:
    """Extends a `PeftModel` around a grafted model. `Trainer` saves and resumes through these methods."""

    peft_class: type

    def save_pretrained(
        self: Any,
        save_directory: str,
        safe_serialization: bool = True,
        selected_adapters: list[str] | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        """`safe_serialization` is ignored, because the placeholder requires safetensors."""
        self.peft_class.save_pretrained(self, save_directory, True, selected_adapters, *args, **options)
        for name in selected_adapters or self.peft_config:
            # peft saves each adapter except the default one in a subdirectory, which is loaded by itself.
            directory = Path(save_directory, "" if name == "default" else name)
            write_graft_beside_adapter(self, directory, options.get("is_main_process", True))

    def load_adapter(self: Any, model_id: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
        with open_adapter(self, model_id, adapter_name, options) as staged_directory:
            if staged_directory:
                model_id, options = staged_directory, options | {"subfolder": None}
            return self.peft_class.load_adapter(self, model_id, adapter_name, *args, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _create_peft_model, (self.peft_class,), self.__getstate__()


@functools.cache
def _get_grafted_peft_class(peft_class: type) -> type:
    namespace = {"peft_class": peft_class, "__module__": peft_class.__module__}
    return type(peft_class.__name__, (_GraftedPeftMixin, peft_class), namespace)


def _create_peft_model(peft_class: type) -> Any:
    return object.__new__(_get_grafted_peft_class(peft_class))


def extend_peft_model(module: Any) -> None:
    """If `module` is a `PeftModel`, make it save and load the graft of the model that it wraps."""
    peft = sys.modules.get("peft")
    if peft and isinstance(module, peft.PeftModel) and not isinstance(module, _GraftedPeftMixin):
        module.__class__ = _get_grafted_peft_class(module.__class__)


def _extend_new_peft_model(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    # peft has no callback for wrapping a model, so detect the assignment of `base_model`.
    if name == "base_model" and isinstance(getattr(submodule, "config", None), GraftedConfigMixin):
        extend_peft_model(module)


nn.modules.module.register_module_module_registration_hook(_extend_new_peft_model)
