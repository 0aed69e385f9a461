"""Rejecting the construction of a model that would silently lack a graft's experts.

An original class runs no code of peerage, so a module registration hook inspects its config.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import yaml  # type: ignore[import-untyped]
from torch import nn
from transformers import PreTrainedModel

from peerage.hf.attachment import get_graft_config, get_grafts
from peerage.hf.layer import Graft

_are_original_classes_allowed = ContextVar("are_original_classes_allowed", default=False)


@contextmanager
def allow_original_classes() -> Iterator[None]:
    """A grafted class builds its backbone with an original class, and then adds the grafts to it."""
    token = _are_original_classes_allowed.set(True)
    try:
        yield
    finally:
        _are_original_classes_allowed.reset(token)


class BaseName(str):
    """The `name_or_path` in the config of a model whose graft is not stored under that name.

    TRL loads both the tokenizer and the reference model from this name, so it has to stay valid. Instead, its
    type marks the config of the reloaded model.
    """

    model: weakref.ref[nn.Module] | None = None

    def omits_experts(self) -> bool:
        """Return whether the base model's output may differ from that of the grafted model."""
        model = None if self.model is None else self.model()
        if model is None or get_graft_config(model).replace:
            return True
        grafts: Any = get_grafts(model)
        return any(graft.is_trained() for graft in grafts)

    # `from_pretrained` converts the name with `str`, and copies the config.

    def __str__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> None:
        """Omit the weak reference, which cannot be pickled."""


def mark_base_name(model: Any) -> None:
    if model.config.name_or_path:
        name = BaseName(model.config.name_or_path)
        name.model = weakref.ref(model)
        model.config.name_or_path = name


def _check_new_model(module: Any, name: str, submodule: nn.Module | None) -> None:
    is_new_model = isinstance(module, PreTrainedModel) and next(module.children(), None) is None
    if not is_new_model or _are_original_classes_allowed.get():
        return
    config = vars(module).get("config")
    if getattr(config, "graft", None) is not None:
        # A task head of the user's may build its backbone, with the grafts, through `AutoModel`.
        if submodule is None or not any(isinstance(child, Graft) for child in submodule.modules()):
            raise ValueError(
                f"config has peerage experts, which {type(module).__name__} would omit: "
                "build the model with from_config of an Auto class"
            )
    elif isinstance(base_name := getattr(config, "name_or_path", None), BaseName):
        if base_name.omits_experts():
            raise ValueError(
                f"{base_name} is the config.name_or_path of a model with peerage experts, but does not "
                "contain them: pass ref_model=copy.deepcopy(model) to a TRL trainer, or save the model and "
                "load that directory; to load the base model alone, use model.name_or_path"
            )
        module.config.name_or_path = str.__str__(base_name)  # The new model is independent of the graft.


nn.modules.module.register_module_module_registration_hook(_check_new_model)
# Model cards store the name.
yaml.add_representer(BaseName, yaml.representer.SafeRepresenter.represent_str)
