"""The tokens whose keys and values a transformers cache holds, which a stock cache does not record."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache
from transformers.cache_utils import DummyLayer


class _TokenHistoryLayer(DummyLayer):
    """An extra cache layer without keys or values, so that the cache reorders and crops `tokens` too."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__()
        self.tokens = tokens

    def reset(self) -> None:
        self.tokens = self.tokens[:, :0]

    def crop(self, tokens_to_remove: int) -> None:
        self.tokens = self.tokens[:, : -abs(tokens_to_remove) or None]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.tokens = self.tokens[beam_idx.to(self.tokens.device)]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.tokens = self.tokens.repeat_interleave(repeats, dim=0)

    def batch_select_indices(self, indices: Any) -> None:
        self.tokens = self.tokens[torch.as_tensor(indices, device=self.tokens.device)]


def prepend_token_history(cache: Any, tokens: Tensor) -> Tensor:
    """Return the cache's tokens followed by `tokens`, `[batch, length, ...]`. `cache` may be None."""
    if cache is None:
        return tokens
    if not isinstance(cache, Cache):
        raise TypeError(f"this graft routes on tokens, which a {type(cache).__name__} cannot store")
    if not (cached_length := int(cache.get_seq_length())):
        return tokens
    layer = _find_history_layer(cache)
    if layer is None or layer.tokens.shape[1] != cached_length:
        raise ValueError(
            f"this graft routes on tokens, but the IDs of the cache's {cached_length} tokens are unknown: "
            "pass a cache that only this model has filled, and use no prefix tuning"
        )
    return torch.cat([layer.tokens.to(tokens.device), tokens], dim=1)


def store_token_history(cache: Cache, tokens: Tensor) -> None:
    """Record all the cache's tokens. Call this after a forward pass, which may append the blocks' layers."""
    if (layer := _find_history_layer(cache)) is None:
        _get_layers(cache).append(_TokenHistoryLayer(tokens))
    else:
        layer.tokens = tokens


def _find_history_layer(cache: Cache) -> _TokenHistoryLayer | None:
    return next(
        (layer for layer in reversed(_get_layers(cache)) if isinstance(layer, _TokenHistoryLayer)), None
    )


def _get_layers(cache: Cache) -> list[Any]:
    return (cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache).layers
