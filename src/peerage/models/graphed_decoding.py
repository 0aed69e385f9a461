"""Decoding one token per step from a CUDA graph, with a preallocated cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from peerage.models.cache import BlockCache, StaticBlockCache
from peerage.utils.cuda_graphs import GraphedFunction

type LogitFunction = Callable[[Tensor, list[BlockCache], Tensor | None], Tensor]

_MIN_CAPACITY = 512


class GraphedDecoder:
    """Wraps the `compute_next_logits` of one `sample_tokens` call. A prompt is prefilled eagerly.

    Attention reads the whole cache, so the capacity starts small and doubles, with a new graph each time.
    `token_context` is the largest number of token IDs that a block's routing reads.
    """

    _run_step: GraphedFunction
    _position: Tensor

    def __init__(self, compute_next_logits: LogitFunction, token_context: int, max_len: int) -> None:
        self._compute_next_logits = compute_next_logits
        self._token_context, self._max_len = token_context, max_len
        self._length = self._capacity = 0
        self._static_cache: list[StaticBlockCache] = []

    @torch.inference_mode()
    def __call__(self, tokens: Tensor, cache: list[BlockCache], padding: Tensor | None) -> Tensor:
        """Return the next logits. The first step after a prefill replaces the entries of `cache`."""
        if len(cache[0]) == 0:
            self._length = tokens.shape[1]
            return self._compute_next_logits(tokens, cache, padding)
        if self._length >= self._capacity:
            self._allocate_cache(cache, tokens.device)
        if cache[0] is not self._static_cache[0]:
            for static_block_cache, block_cache in zip(self._static_cache, cache, strict=True):
                static_block_cache.copy_from(block_cache)
            cache[:] = self._static_cache
            self._position.fill_(self._length)
        self._length += 1
        return self._run_step(tokens) if padding is None else self._run_step(tokens, padding)

    def _allocate_cache(self, template: list[BlockCache], device: torch.device) -> None:
        self._capacity = min(max(1 << self._length.bit_length(), _MIN_CAPACITY), self._max_len)
        self._position = position = torch.zeros(1, dtype=torch.int64, device=device)
        self._static_cache = [
            StaticBlockCache(block_cache, self._capacity, self._token_context, position)
            for block_cache in template
        ]
        # A reference to `self` would form a cycle, and the device memory would wait for a garbage collection.
        compute_next_logits = self._compute_next_logits
        cache: list[BlockCache] = list(self._static_cache)

        def run_step(tokens: Tensor, padding: Tensor | None = None) -> Tensor:
            logits = compute_next_logits(tokens, cache, padding)
            position.add_(1)
            return logits

        self._run_step = GraphedFunction(run_step, device)
