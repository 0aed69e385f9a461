"""Conversion of DeepMind's Haiku transformer language model."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerage.models import LanguageModel, Transformer


def from_haiku(
    params: Mapping[str, Mapping[str, Any]], *, num_heads: int, pad_token: int | None
) -> LanguageModel:
    """Convert the parameters of DeepMind's Haiku transformer example to an equivalent `LanguageModel`.

    ```python
    model = from_haiku(params, num_heads=8, pad_token=0)
    logits = model(tokens)      # [batch, length, vocab_size]
    ```

    Args:
        params: The Haiku parameters, as `{module: {name: array}}`. They are copied and cast to fp32.
        num_heads: The number of attention heads, which `params` does not record.
        pad_token: The ID of the padding token, which `params` does not record, or None.

    Returns:
        A model that maps `[batch, length]` tokens to the Haiku model's `[batch, length, vocab_size]` logits.
    """
    reader = _ParameterReader(params)
    state_dict = {
        "embedding.weight": reader.read_tensor("language_model/embed", "embeddings"),
        "positions.weight": reader.read_tensor("language_model", "positional_embeddings"),
        **reader.read_linear("head", "language_model/linear"),
    }
    num_layers = next(
        index
        for index in itertools.count(1)
        if f"{_format_module_name('multi_head_attention', index)}/query" not in params
    )
    for index in range(num_layers):
        block, attention = f"transformer.blocks.{index}", _format_module_name("multi_head_attention", index)
        state_dict |= reader.read_layer_norm(
            f"{block}.attention_norm", _format_module_name("layer_norm", 2 * index)
        )
        state_dict |= reader.read_linear(
            f"{block}.attention.proj_in", *(f"{attention}/{name}" for name in ("query", "key", "value"))
        )
        state_dict |= reader.read_linear(f"{block}.attention.proj_out", f"{attention}/linear")
        state_dict |= reader.read_layer_norm(
            f"{block}.ffn_norm", _format_module_name("layer_norm", 2 * index + 1)
        )
        state_dict |= reader.read_linear(f"{block}.ffn.proj_in", _format_module_name("linear", 2 * index))
        state_dict |= reader.read_linear(
            f"{block}.ffn.proj_out", _format_module_name("linear", 2 * index + 1)
        )
    state_dict |= reader.read_layer_norm(
        "transformer.norm", _format_module_name("layer_norm", 2 * num_layers)
    )
    if reader.unread_keys:
        raise ValueError(f"params has unexpected keys: {', '.join(sorted(reader.unread_keys))}")

    vocab_size, model_size = state_dict["embedding.weight"].shape
    total_head_dim = state_dict["transformer.blocks.0.attention.proj_out.weight"].shape[1]
    if num_heads < 1 or total_head_dim % num_heads:
        raise ValueError(f"{num_heads=} must divide the total size of the attention heads, {total_head_dim}")
    transformer = Transformer(
        model_size,
        num_heads=num_heads,
        num_layers=num_layers,
        attn_size=total_head_dim // num_heads,
        widening_factor=len(state_dict["transformer.blocks.0.ffn.proj_in.weight"]) // model_size,
        ffn="dense",
        device="meta",
    )
    max_len, pad_token = len(state_dict["positions.weight"]), None if pad_token is None else int(pad_token)
    model = LanguageModel(transformer, vocab_size=vocab_size, max_len=max_len, pad_token=pad_token)
    model.load_state_dict(state_dict, assign=True)
    return model


def _format_module_name(module_type: str, index: int) -> str:
    """Return Haiku's name of a module: those of one type are numbered in call order, except the first."""
    return f"transformer/{module_type}_{index}" if index else f"transformer/{module_type}"


class _ParameterReader:
    """Reads Haiku parameters as tensors, and tracks the keys that have not been read."""

    def __init__(self, params: Mapping[str, Mapping[str, Any]]) -> None:
        if not all(isinstance(arrays, Mapping) for arrays in params.values()):
            raise TypeError("params must be a nested mapping in Haiku's format, {module: {name: array}}")
        self.params = params
        self.unread_keys = {f"{module}:{name}" for module in params for name in params[module]}

    def read_tensor(self, module: str, name: str) -> Tensor:
        if name not in self.params.get(module, {}):
            raise ValueError(f"params is missing the key {name!r} in module {module!r}")
        self.unread_keys.discard(f"{module}:{name}")
        return torch.from_numpy(np.array(self.params[module][name], dtype=np.float32))

    def read_linear(self, prefix: str, *modules: str) -> dict[str, Tensor]:
        """Return the state dict entries of one linear layer that concatenates the outputs of `modules`."""
        return {
            f"{prefix}.weight": torch.cat(
                [self.read_tensor(module, "w").T for module in modules]
            ).contiguous(),
            f"{prefix}.bias": torch.cat([self.read_tensor(module, "b") for module in modules]),
        }

    def read_layer_norm(self, prefix: str, module: str) -> dict[str, Tensor]:
        return {
            f"{prefix}.weight": self.read_tensor(module, "scale"),
            f"{prefix}.bias": self.read_tensor(module, "offset"),
        }
