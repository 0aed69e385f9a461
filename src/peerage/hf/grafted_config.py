"""The config of a grafted model: its base model's config, with a `graft` entry.

In memory it keeps the base's `model_type`, by which peft, TRL and tokenizers look things up. In
config.json it has a type of its own, so that a directory either loads with its experts or does not load.
"""

import json
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from peerage.hf.hub_files import build_auto_map
from peerage.hf.pretrained import ExpertsConfigMixin
from peerage.serialization.versions import FORMAT_VERSION, check_format_version

STORED_MODEL_TYPE = "peerage_graft"

_ARCHITECTURE_PREFIX = "Grafted"
# An original class would skip the experts with a warning. It rejects this weights file name, and quotes it.
_LOAD_ERROR_MESSAGE = (
    "(it has peerage experts: install peerage, import peerage.hf, and open it with an Auto class)"
)


class LoadingSource(NamedTuple):
    """The checkpoint that a grafted class is loading, and whether an adapter with a graft follows it."""

    name: Any
    hub_options: dict[str, Any]
    has_adapter: bool


loading_source: ContextVar[LoadingSource | None] = ContextVar("loading_source", default=None)


class GraftedConfigMixin(ExpertsConfigMixin):
    auto_map: ClassVar[dict[str, str]] = {}

    def __init__(self, **values: Any) -> None:
        super().__init__(**_from_stored_form(values))

    @property
    def transformers_weights(self) -> str | None:
        return None if loading_source.get() or not hasattr(self, "graft") else _LOAD_ERROR_MESSAGE

    @classmethod
    def get_config_dict(cls, *args: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        values, unused_options = super().get_config_dict(*args, **options)
        return _from_stored_form(values), unused_options

    def to_json_string(self, use_diff: bool = True) -> str:
        values = json.loads(super().to_json_string(use_diff))
        if "graft" in values:
            values["graft"] |= {"format_version": FORMAT_VERSION, "base_type": values["model_type"]}
            values |= {
                "model_type": STORED_MODEL_TYPE,
                "transformers_weights": _LOAD_ERROR_MESSAGE,
                "auto_map": build_auto_map(
                    AutoConfig="GraftedConfig", AutoModelForCausalLM="AutoModelForCausalLM"
                ),
                # Tools such as TRL look these names up in transformers before they try an Auto class.
                "architectures": [
                    _ARCHITECTURE_PREFIX + name.removeprefix(_ARCHITECTURE_PREFIX)
                    for name in values.get("architectures") or ()
                ],
            }
        return json.dumps(values, indent=2, sort_keys=True) + "\n"


def get_base_type(values: dict[str, Any], directory: str = "") -> str:
    """Return the base `model_type` of a stored config."""
    path, graft = Path(directory, "config.json"), values.get("graft")
    if not isinstance(graft, dict) or "base_type" not in graft:
        raise ValueError(f"{path}: has model_type {STORED_MODEL_TYPE}, but no graft with a base_type")
    check_format_version(path, graft.get("format_version"))
    return graft["base_type"]


def _from_stored_form(values: dict[str, Any]) -> dict[str, Any]:
    if values.get("model_type") != STORED_MODEL_TYPE:
        return values
    graft = {
        key: value for key, value in values["graft"].items() if key not in ("format_version", "base_type")
    }
    config_values = {
        key: value for key, value in values.items() if key not in ("transformers_weights", "auto_map")
    }
    return config_values | {
        "model_type": get_base_type(values, values.get("name_or_path", "")),
        "graft": graft,
    }
