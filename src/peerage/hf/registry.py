"""The grafted subclass of each original config and model class, and their registration with the Auto classes.

A subclass keeps the name and the module of its original class, by which transformers selects losses,
checkpoint conversions and attention implementations.
"""

import functools
import re
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from peerage.hf.grafted_config import STORED_MODEL_TYPE, GraftedConfigMixin, get_base_type
from peerage.hf.grafted_model import GraftedModelMixin
from peerage.hf.pretrained import ExpertsConfigMixin


class GraftedConfig(ExpertsConfigMixin, PreTrainedConfig):
    """What `AutoConfig` finds for a stored grafted config. It builds the subclass for the base model."""

    model_type = STORED_MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        base_type = get_base_type(config_dict, options.get("name_or_path", ""))
        if base_type not in CONFIG_MAPPING:
            raise ValueError(
                f"the graft's base model has type {base_type!r}, which transformers does not know"
            )
        return get_grafted_class(CONFIG_MAPPING[base_type]).from_dict(config_dict, **options)


def get_grafted_class(original_class: Any) -> Any:
    """Return the grafted subclass of a config or model class."""
    if issubclass(original_class, GraftedConfigMixin | GraftedModelMixin):
        return original_class
    if issubclass(original_class, PreTrainedConfig):
        return _register_config_class(original_class)
    _register_config_class(original_class.config_class)
    return _create_subclass(original_class)


@functools.cache
def _register_config_class(original_class: type) -> type:
    config_class = _create_subclass(original_class)
    for name, mapping in vars(modeling_auto).items():
        if re.fullmatch(r"MODEL_\w*MAPPING", name) and original_class in mapping:
            classes = mapping[original_class]
            grafted = (
                tuple(map(_create_subclass, classes)) if type(classes) is tuple else _create_subclass(classes)
            )
            mapping.register(config_class, grafted, exist_ok=True)
    return config_class


@functools.cache
def _create_subclass(original_class: Any) -> type:
    def reduce_instance(self: Any, protocol: int) -> Any:  # Pickle cannot find the subclass by its name.
        return _create_instance, (original_class,), self.__getstate__()

    namespace = {"__module__": original_class.__module__, "__reduce_ex__": reduce_instance}
    if issubclass(original_class, PreTrainedConfig):
        # transformers generates `__init__` for a config class that does not define one.
        namespace["__init__"] = GraftedConfigMixin.__init__
        return type(original_class)(original_class.__name__, (GraftedConfigMixin, original_class), namespace)
    namespace["config_class"] = _create_subclass(original_class.config_class)
    return type(original_class)(original_class.__name__, (GraftedModelMixin, original_class), namespace)


def _create_instance(original_class: type) -> Any:
    return object.__new__(get_grafted_class(original_class))


AutoConfig.register(STORED_MODEL_TYPE, GraftedConfig)
