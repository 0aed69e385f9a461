"""The causal self-attention of a transformer block."""

from typing import Any

import torch
from torch import Tensor, nn

from peerage.layers.attention import compute_attention
from peerage.models.backbone import Backbone, normalize_rms
from peerage.models.cache import BlockCache
from peerage.ops import get_accumulation_dtype

type RotaryEmbedding = tuple[Tensor, Tensor]

_ROTARY_BASE = 10_000


class SelfAttention(nn.Module):
    def __init__(
        self, dim: int, heads: int, head_dim: int, backbone: Backbone, shift_keys: bool, **factory_kwargs: Any
    ) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim
        self.normalize_queries_and_keys = backbone.normalize_queries_and_keys
        self.shifted_head_count = (heads + 1) // 2 if shift_keys else 0
        self.proj_in = backbone.build_input_projection(dim, 3 * heads * head_dim, **factory_kwargs)
        self.proj_out = backbone.build_output_projection(heads * head_dim, dim, **factory_kwargs)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        rotary_embedding: RotaryEmbedding | None,
        cache: BlockCache | None,
    ) -> Tensor:
        queries, keys, values = self.proj_in(x).unflatten(2, (3, self.heads, self.head_dim)).unbind(2)
        if self.normalize_queries_and_keys:
            queries, keys = normalize_rms(queries), normalize_rms(keys)
        if self.shifted_head_count:
            keys = self._shift_keys(keys, mask, cache)
        if rotary_embedding is not None:
            queries = _apply_rotary_embedding(queries, rotary_embedding)
            keys = _apply_rotary_embedding(keys, rotary_embedding)
        attention_output = compute_attention(queries, keys, values, mask, causal=True, cache=cache)
        return self.proj_out(attention_output.flatten(2))

    def _shift_keys(self, keys: Tensor, mask: Tensor | None, cache: BlockCache | None) -> Tensor:
        """Replace each key with the previous token's key in the first `shifted_head_count` heads.

        A single such head can act as an induction head: it copies the token that followed a match.
        """
        keys_to_shift, other_keys = keys.split(
            [self.shifted_head_count, self.heads - self.shifted_head_count], dim=2
        )
        if mask is not None:
            keys_to_shift = keys_to_shift.where(mask[:, :, None, None], 0)
        if cache is None or cache.unshifted_keys is None:
            previous_key = keys_to_shift.new_zeros(len(keys_to_shift), 1, *keys_to_shift.shape[2:])
        else:
            previous_key = cache.unshifted_keys[:, -1:]
        keys_to_shift = torch.cat([previous_key, keys_to_shift], dim=1)
        if cache is not None:
            cache.store_unshifted_keys(keys_to_shift[:, 1:])
        return torch.cat([keys_to_shift[:, :-1], other_keys], dim=2)


def compute_rotary_embedding(positions: Tensor, head_dim: int, dtype: torch.dtype) -> RotaryEmbedding:
    """Return the cosines and signed sines of RoPE (Su et al., 2021), both `[..., length, 1, head_dim]`."""
    even_indices = torch.arange(0, head_dim, 2, device=positions.device, dtype=get_accumulation_dtype(dtype))
    angles = positions[..., None, None] * _ROTARY_BASE ** -(even_indices / head_dim)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _apply_rotary_embedding(x: Tensor, rotary_embedding: RotaryEmbedding) -> Tensor:
    cos, sin = rotary_embedding
    return torch.addcmul(x * cos, x.roll(x.shape[3] // 2, dims=3), sin).to(x.dtype)
