"""Routing a large batch in chunks, so that a chunk's queries and gradients fit in the CPU cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from peerage.layers.linear import QueryProjection
from peerage.layers.modules import is_unmodified

_CHUNK_ELEMENTS = 1 << 21
_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 1024, 4096


def map_token_chunks(
    function: Callable[[Tensor], tuple[Tensor, ...]], tokens: Tensor, query: QueryProjection
) -> tuple[Tensor, ...]:
    """Return `function(tokens)`, for a function that applies `query` and treats each token independently."""
    is_eager = not torch.compiler.is_compiling() and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    # A hook on `query` expects the whole batch.
    if tokens.is_cpu and is_eager and is_unmodified(query, QueryProjection):
        chunk_size = min(max(_CHUNK_ELEMENTS // query.out_features, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
        if len(tokens) > 2 * chunk_size:
            return tuple(map(torch.cat, zip(*map(function, tokens.split(chunk_size)), strict=True)))
    return function(tokens)
