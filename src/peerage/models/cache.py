"""What a transformer block stores between decoding steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from peerage.layers.attention import KVCache
from peerage.layers.token_windows import NO_TOKEN
from peerage.ops import cast, get_activation_dtype


class BlockCache(KVCache):
    """A `KVCache` that also stores what a block reads of the newest tokens, apart from attention.

    A shifted head uses each of `unshifted_keys` as the key of the next token. A token-routed layer reads
    `token_ids`.
    """

    unshifted_keys: Tensor | None = None
    token_ids: Tensor | None = None

    def get_next_positions(self, count: int, device: torch.device) -> Tensor:
        return torch.arange(len(self), len(self) + count, device=device)

    def store_unshifted_keys(self, keys: Tensor) -> None:
        self.unshifted_keys = keys

    def extend_token_ids(self, token_ids: Tensor, past_length: int) -> Tensor:
        """Store the new `token_ids`, and return them after up to `past_length` earlier ones."""
        if self.token_ids is not None and past_length:
            token_ids = torch.cat([self.token_ids[:, -past_length:], token_ids], dim=1)
        self.token_ids = token_ids
        return token_ids


def compute_positions(cache: list[BlockCache] | None, count: int, device: torch.device) -> Tensor:
    """Return the positions of `count` tokens that follow those in `cache`."""
    return cache[0].get_next_positions(count, device) if cache else torch.arange(count, device=device)


class StaticBlockCache(BlockCache):
    """A preallocated cache for one token per call, whose tensors keep their shapes and addresses.

    It has `capacity` positions, and the other sizes of the non-empty `template`. The unused positions are
    masked. A call writes at `position`, a `[1]` device tensor that the caller advances.
    """

    _tensors: tuple[Tensor, Tensor, Tensor]

    def __init__(self, template: BlockCache, capacity: int, token_context: int, position: Tensor) -> None:
        assert template._tensors is not None
        keys = template._tensors[0]
        batch_size, heads, _, head_dim = keys.shape
        shape, dtype = (batch_size, heads, capacity, head_dim), get_activation_dtype(keys)
        mask = keys.new_zeros(batch_size, capacity, dtype=torch.bool)
        self._tensors = keys.new_zeros(shape, dtype=dtype), keys.new_zeros(shape, dtype=dtype), mask
        self._position = position
        if template.unshifted_keys is not None:
            self.unshifted_keys = torch.empty_like(template.unshifted_keys[:, -1:])
        if template.token_ids is not None:
            self.token_ids = position.new_empty(batch_size, token_context)

    def __len__(self) -> int:
        """Return an upper bound on the number of past positions. Only the device has the exact number."""
        return self._tensors[0].shape[2] - 1

    def copy_from(self, source: BlockCache) -> None:
        """Replace the contents with those of the non-empty `source`."""
        assert source._tensors is not None
        (keys, values, mask), (source_keys, source_values, source_mask) = self._tensors, source._tensors
        length = source_keys.shape[2]
        keys[:, :, :length], values[:, :, :length] = source_keys, source_values
        mask[:, :length], mask[:, length:] = True if source_mask is None else source_mask, False
        if source.unshifted_keys is not None:
            self.store_unshifted_keys(source.unshifted_keys[:, -1:])
        if self.token_ids is not None and source.token_ids is not None:
            width = self.token_ids.shape[1]
            self.token_ids.copy_(F.pad(source.token_ids, (width, 0), value=NO_TOKEN)[:, -width:])

    def get_next_positions(self, count: int, device: torch.device) -> Tensor:
        if count != 1:
            raise ValueError(f"a StaticBlockCache takes one token per call, not {count}")
        return self._position

    def store_unshifted_keys(self, keys: Tensor) -> None:
        assert self.unshifted_keys is not None
        self.unshifted_keys.copy_(keys)

    def extend_token_ids(self, token_ids: Tensor, past_length: int) -> Tensor:
        assert self.token_ids is not None
        return self.token_ids.copy_(torch.cat([self.token_ids[:, 1:], token_ids], dim=1))

    def extend(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        cached_keys, cached_values, cached_mask = self._tensors
        cached_keys.index_copy_(2, self._position, cast(keys, cached_keys.dtype))
        cached_values.index_copy_(2, self._position, cast(values, cached_values.dtype))
        if mask is None:
            cached_mask.index_fill_(1, self._position, True)
        else:
            cached_mask.index_copy_(1, self._position, mask)
        return self._tensors
