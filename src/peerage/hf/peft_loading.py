"""Making peft's loaders add an adapter's saved graft to a base model that has none."""

import functools
import sys
from typing import Any

from torch import nn

from peerage.hf.adapters import GRAFT_MARKER, find_graft
from peerage.hf.attachment import is_grafted
from peerage.hf.grafting import load_graft


def _load_graft_and_adapter(model: Any, model_id: Any, *args: Any, **options: Any) -> Any:
    del model.load_adapter  # The class's method applies again, which `load_graft` extends.
    if not is_grafted(model) and (directory := find_graft(model_id, options)):
        load_graft(model, directory.path)
    return model.load_adapter(model_id, *args, **options)


def _intercept_first_load(module: Any, name: str, submodule: nn.Module | None) -> None:
    # A new `PeftModel` has its adapter's config when it assigns one of these submodules.
    peft = sys.modules.get("peft")
    if name in ("base_model", "prompt_encoder") and peft and isinstance(module, peft.PeftModel):
        configs = getattr(submodule if name == "base_model" else module, "peft_config", {})
        if any(GRAFT_MARKER in (config.auto_mapping or ()) for config in configs.values()):
            module.load_adapter = functools.partial(_load_graft_and_adapter, module)


nn.modules.module.register_module_module_registration_hook(_intercept_first_load)
