"""Fused attention with causal and padding masks, and its key-value cache."""

import torch
import torch.nn.functional as F
from torch import Tensor


class KVCache:
    """The past keys and values of one attention layer, so that decoding does not recompute them.

    The constructor takes no arguments. `len(cache)` is the number of cached positions.

    ```python
    layer, cache = PKAttention(256, num_key_values=10_000), KVCache()
    y = layer(prompt, cache=cache)          # [batch, length, 256]
    y = layer(next_token, cache=cache)      # [batch, 1, 256]
    ```

    Shape:
        keys, values: `[batch, heads, length, head_dim]`.
        mask: `[batch, length]` and false at padding, or None.
    """

    def __init__(self) -> None:
        self._tensors: tuple[Tensor, Tensor, Tensor | None] | None = None

    def __len__(self) -> int:
        return 0 if self._tensors is None else self._tensors[0].shape[2]

    def extend(
        self, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append new positions, and return the keys, values and mask of all cached positions."""
        if self._tensors is not None:
            past_keys, past_values, past_mask = self._tensors
            if len(past_keys) != len(keys):
                raise ValueError(
                    f"the cache has batch size {len(past_keys)}, but the input has batch size {len(keys)}: "
                    "use a new KVCache for each batch"
                )
            if mask is not None or past_mask is not None:
                mask = torch.cat(
                    [_materialize_mask(past_mask, past_keys), _materialize_mask(mask, keys)], dim=1
                )
            keys, values = torch.cat([past_keys, keys], dim=2), torch.cat([past_values, values], dim=2)
        self._tensors = keys, values, mask
        return self._tensors


def compute_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    dropout: float = 0.0,
    cache: KVCache | None = None,
) -> Tensor:
    """Compute attention over `[batch, length, heads, head_dim]` tensors and the past positions in `cache`.

    Keys where `mask` (`[batch, length]`) is false are masked. A query whose keys are all masked outputs 0.
    """
    queries, keys, values = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    past_length = 0
    if cache is not None:
        past_length = len(cache)
        keys, values, mask = cache.extend(keys, values, mask)
        # A single query is the last position, so it attends to every key.
        causal = causal and bool(queries.shape[2] > 1)
    if mask is None and not (causal and past_length):
        output = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout, is_causal=causal)
        return output.transpose(1, 2)

    attention_mask = _materialize_mask(mask, keys)[:, None, None, :]
    if causal:
        causal_mask = attention_mask.new_ones(queries.shape[2], keys.shape[2]).tril(past_length)
        attention_mask = attention_mask & causal_mask
    # The fused kernels differ on fully masked rows, so unmask those rows and zero their output.
    has_unmasked_key = attention_mask.any(dim=3, keepdim=True)
    output = F.scaled_dot_product_attention(
        queries, keys, values, attention_mask | ~has_unmasked_key, dropout
    )
    return output.where(has_unmasked_key, 0).transpose(1, 2)


def _materialize_mask(mask: Tensor | None, keys: Tensor) -> Tensor:
    """Return `mask`, or an all-true `[batch, length]` mask if it is None."""
    return keys.new_ones(keys.shape[0], keys.shape[2], dtype=torch.bool) if mask is None else mask
