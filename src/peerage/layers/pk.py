"""Product-key retrieval as a standalone layer."""

from typing import ClassVar, Unpack

import torch
from torch import Tensor

from peerage.layers.base import Device, ProductKeyLayer
from peerage.layers.router import Router, RouterOptions
from peerage.utils.arguments import check_counts, rename_arguments


class PK(ProductKeyLayer):
    """Retrieves each head's top-k of `max_index = num_keys ** product_keys` indices, with their scores.

    ```python
    scores, indices = PK(512, num_keys=100, product_keys=3)(x)      # both [..., 8, 16]
    ```

    Args:
        dim: The size of the last dimension of the input.
        heads: The number of router heads.
        num_keys: The number of sub-keys in each set.
        product_keys: The number of sub-key sets.
        final_topk: The number of indices that each head selects per token.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **routing: `dim_key`, `product_key_topk`, `share_keys`, `normalize_keys`, `query_norm` and
            `router_lr_scale`, which are passed to `Router`.

    Shape:
        x: `[..., dim]`.
        mask: `[...]`.
        scores, indices: `[..., heads, final_topk]`, in descending order of score.
    """

    ROUTER_ARGUMENT_NAMES: ClassVar[dict[str, str]] = {
        "num_experts": "max_index",
        "num_experts_per_head": "final_topk",
    }

    def __init__(
        self,
        dim: int,
        *,
        heads: int = 8,
        num_keys: int = 1000,
        product_keys: int = 2,
        final_topk: int = 16,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **routing: Unpack[RouterOptions],
    ) -> None:
        check_counts(num_keys=num_keys, product_keys=product_keys)
        with rename_arguments(self.ROUTER_ARGUMENT_NAMES):
            router = Router(
                dim,
                heads=heads,
                num_experts=num_keys**product_keys,
                num_experts_per_head=final_topk,
                product_keys=product_keys,
                non_competing_scores=True,  # The gates are unused, and ReLU gates allow `final_topk=1`.
                device=device,
                dtype=dtype,
                **routing,
            )
        super().__init__(router)
        self.num_keys, self.product_keys, self.final_topk = num_keys, product_keys, final_topk
        self.max_index = router.num_experts

    def forward(
        self, x: Tensor, softmax_scores: bool = False, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and indices, both `[..., heads, final_topk]`.

        `softmax_scores` applies a softmax within each head. Where `mask` is false, the scores are 0 and the
        indices are -1.
        """
        route = self.router(x, mask)
        scores, indices = (tensor.unflatten(-1, (self.heads, -1)) for tensor in (route.scores, route.experts))
        # Both results are new tensors, which the caller may modify in place.
        scores = scores.softmax(dim=-1).where(indices >= 0, 0) if softmax_scores else scores.clone()
        return scores, indices.clone()
