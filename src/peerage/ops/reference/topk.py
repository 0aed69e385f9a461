"""Reference implementation of `product_topk`."""

import torch
from torch import Tensor


def product_topk(
    scores: Tensor, experts: Tensor, queries: Tensor, keys: Tensor, sizes: list[int], k: int, candidates: int
) -> None:
    # Factors are merged one at a time: every prefix of a top-k combination is among the top k prefixes.
    best_sums = scores.new_zeros(*scores.shape[:2], 1)
    best_experts = torch.zeros_like(best_sums, dtype=torch.int64)
    for query, sub_keys, size in zip(queries.unbind(2), keys.split(sizes, dim=1), sizes, strict=True):
        with torch.autocast(queries.device.type, enabled=False):
            sub_scores = torch.einsum("thd,hnd->thn", query.to(best_sums.dtype), sub_keys.to(best_sums.dtype))
        sub_scores, sub_key_indices = sub_scores.topk(min(k, candidates, size))
        sums = (best_sums[..., :, None] + sub_scores[..., None, :]).flatten(2)
        best_sums, top_indices = sums.topk(min(k, sums.shape[2]))
        best_experts = (
            (best_experts[..., :, None] * size + sub_key_indices[..., None, :])
            .flatten(2)
            .gather(2, top_indices)
        )
    scores.copy_(best_sums)
    experts.copy_(best_experts)
