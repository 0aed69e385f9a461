"""Recovering token IDs from `inputs_embeds`, for the layers that route on tokens."""

import torch
from torch import Tensor, nn

from peerage.layers.token_windows import NO_TOKEN

_VOCABULARY_CHUNK_SIZE = 8192
_RELATIVE_TOLERANCE = 1e-2  # It exceeds bf16's rounding error.


@torch.no_grad()
def find_token_ids(x: Tensor, embedding: nn.Module, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return the token whose embedding equals each vector of `x`, and whether a second token's does too.

    `x` is `[batch, length, dim]`. A vector that is no token's embedding gets `NO_TOKEN`.
    """
    x, distances, candidates = x.float(), [], []
    with torch.autocast(x.device.type, enabled=False):
        for ids in torch.arange(vocab_size, device=x.device).split(_VOCABULARY_CHUNK_SIZE):
            nearest = torch.cdist(x, embedding(ids[None]).to(x)).topk(min(2, len(ids)), largest=False)
            distances.append(nearest.values)
            candidates.append(ids[nearest.indices])
        ids = torch.cat(candidates, dim=2).gather(
            2, torch.cat(distances, dim=2).topk(2, largest=False).indices
        )
        is_match = torch.isclose(x[:, :, None], embedding(ids).to(x), rtol=_RELATIVE_TOLERANCE).all(dim=3)
    nearest_ids, second_ids = ids.where(is_match, NO_TOKEN).unbind(dim=2)
    return nearest_ids.where(nearest_ids != NO_TOKEN, second_ids), is_match.all(dim=2)
