"""Identifying a graft's base model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from peerage.hf.attachment import get_base_parameters

_SAMPLE_SIZE = 8


@dataclass(frozen=True)
class BaseModelFingerprint:
    """The first values of each weight below the task head. It is independent of dtype, path and adapters."""

    name: str
    model_type: str
    samples: dict[str, list[float]]

    @classmethod
    def from_model(cls, model: Any) -> Self:
        samples = {}
        for key, param in get_base_parameters(model.base_model).items():
            # A quantized, sharded or offloaded weight has no sample.
            is_readable = param.is_floating_point() and type(param.data) is torch.Tensor and not param.is_meta
            samples[key] = param.detach().flatten()[:_SAMPLE_SIZE].tolist() if is_readable else []
        name = model.name_or_path
        return cls(
            str(Path(name).absolute()) if name and Path(name).exists() else name,
            model.config.model_type,
            samples,
        )

    def describe_difference(self, model: Any, ignored_modules: tuple[str, ...] = ()) -> str | None:
        """Return how `model` differs from the fingerprinted one, apart from the named modules, or None."""
        other = self.from_model(model)
        if other.model_type != self.model_type:
            return f"its type is {other.model_type}, not {self.model_type}"
        samples = _remove_peft_names(self.samples, model.base_model_prefix)
        for key, values in samples.items():
            if key not in other.samples:
                return f"it has no {key}"
            expected, actual = torch.tensor(values), torch.tensor(other.samples[key])
            # The tolerances are twice bf16's rounding error, and fp16's smallest step.
            if len(expected) == len(actual) and not torch.allclose(expected, actual, rtol=2**-7, atol=2**-24):
                return f"its {key} differs"
        ignored = tuple(f"{name.removeprefix(f'{model.base_model_prefix}.')}." for name in ignored_modules)
        extra_keys = (key for key in other.samples if key not in samples and not key.startswith(ignored))
        return next((f"it also has {key}" for key in extra_keys), None)


def _remove_peft_names(samples: dict[str, list[float]], base_model_prefix: str) -> dict[str, list[float]]:
    """Migrate the samples of format version 2, which named a peft model's weights as peft does."""
    if not any(".base_layer." in key for key in samples):
        return samples
    wrapper_prefix = f"model.{base_model_prefix}."
    prefix = wrapper_prefix if any(key.startswith(wrapper_prefix) for key in samples) else ""
    return {
        re.sub(r"\.(base_layer|original_module)\.", ".", key.removeprefix(prefix)): values
        for key, values in samples.items()
        if key.startswith(prefix) and not re.search(r"\.(lora_|modules_to_save\.)", key)
    }
