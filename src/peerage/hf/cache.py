"""A transformers cache in the form that the blocks of a peerage model use."""

from typing import Any

import torch
from torch import Tensor

from peerage.models.cache import BlockCache

_ID_BYTES = 4


class TransformersBlockCache(BlockCache):
    """One block's view of a transformers `Cache` that holds `length` tokens, for one forward pass.

    All state lives in that cache, so that beam search can reorder it and assisted generation can crop it.
    The unshifted keys that shifted heads pass to the next token are stored as extra columns of the values,
    followed by the token IDs of a token-routed block, with one byte per column so that bf16 is exact.
    `mask`, `[batch, length + new tokens]`, is false at padding.
    """

    def __init__(
        self, cache: Any, block_index: int, length: int, mask: Tensor | None, attention: Any
    ) -> None:
        super().__init__()
        self._cache, self._block_index, self._length, self._mask = cache, block_index, length, mask
        if length and attention.shifted_head_count:
            last_values = cache.layers[block_index].values[:, :, length - 1 : length]
            key_columns = slice(attention.head_dim, 2 * attention.head_dim)
            unshifted_keys = last_values[:, : attention.shifted_head_count, :, key_columns]
            self.unshifted_keys = unshifted_keys.transpose(1, 2)

    def __len__(self) -> int:
        return self._length

    def extend_token_ids(self, token_ids: Tensor, past_length: int) -> Tensor:
        self.token_ids = token_ids
        if not (self._length and past_length):
            return token_ids
        past_positions = slice(max(self._length - past_length, 0), self._length)
        id_bytes = self._cache.layers[self._block_index].values[:, 0, past_positions, -_ID_BYTES:]
        return torch.cat([id_bytes.to(torch.uint8).contiguous().view(torch.int32)[..., 0], token_ids], dim=1)

    def extend(
        self, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        width, length = values.shape[3], self._length + keys.shape[2]
        if self.unshifted_keys is not None:
            unshifted_keys = torch.zeros_like(values)
            unshifted_keys[:, : self.unshifted_keys.shape[2]] = self.unshifted_keys.transpose(1, 2)
            values = torch.cat([values, unshifted_keys], dim=3)
        if self.token_ids is not None:
            id_bytes = self.token_ids.int().contiguous()[:, None, :, None].view(torch.uint8)
            values = torch.cat([values, id_bytes.to(values.dtype).expand(-1, values.shape[1], -1, -1)], dim=3)
        keys, values = self._cache.update(keys, values, self._block_index)
        return keys[:, :, :length], values[:, :, :length, :width], self._mask  # A static cache is longer.
