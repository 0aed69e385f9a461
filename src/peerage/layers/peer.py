"""The PEER layer of "Mixture of A Million Experts" (He, 2024)."""

from collections.abc import Callable
from typing import Literal, Self, Unpack

import torch
from torch import Tensor, nn

from peerage.layers.base import OUTPUT_STD, Device, ProductKeyLayer
from peerage.layers.decoding import decode_peer
from peerage.layers.inputs import build_activation
from peerage.layers.modules import is_unmodified
from peerage.layers.router import Router, RouterOptions
from peerage.layers.settings import Settings
from peerage.layers.token_features import TokenFeatures
from peerage.layers.token_windows import check_token_ids
from peerage.ops import cast
from peerage.utils.arguments import check_counts

type QuerySource = Literal["hidden", "tokens", "both"]


class PEER(ProductKeyLayer):
    """A feed-forward layer that routes each token to a few of its many single-neuron experts.

    `y = Σ gate(score_e) · dropout(activation(down[e] · x)) · up[e]`, summed over each head's top-k experts.

    ```python
    layer = PEER(512, num_experts=1_000_000, pre_rmsnorm=True)
    x = x + layer(x)      # [..., 512]
    ```

    Args:
        dim: The size of the last dimension of the input and the output.
        heads: The number of router heads. A token uses `heads * num_experts_per_head` experts.
        num_experts: The number of experts.
        num_experts_per_head: The number of experts that each head selects per token.
        activation: The activation's module class, such as `nn.GELU` or `Tilt`.
        separate_embed_per_head: Whether each head has a separate set of `num_experts` experts.
        pre_rmsnorm: Whether to apply RMSNorm to the input.
        non_competing_scores: Whether the gates are `relu(score)` instead of a softmax within each head.
        dropout: The dropout probability of the experts' activations.
        query_source: What the router reads: the input `x` ("hidden"), learned embeddings of the last
            `query_order` token IDs ("tokens"), or their sum ("both"). The experts always read `x`.
        query_order: The number of token IDs that the router reads, up to the current one.
        vocab_size: The number of token IDs, which "tokens" and "both" require. Larger IDs wrap around.
        share_tables_with: Another `PEER` whose tables this layer uses instead of creating new ones.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        table_dtype: The dtype of the tables (default: `dtype`).
        **routing: `dim_key`, `product_key_topk`, `share_keys`, `normalize_keys`, `query_norm` and
            `router_lr_scale`, which are passed to `Router`.

    Shape:
        x: `[..., dim]`.
        train_mem_mask: `[num_experts]`.
        mask: `[...]`.
        token_ids: `[..., past + length]`, for `x` of shape `[..., length, dim]`.
        output: `[..., dim]`.
    """

    _OUTPUT_TABLE_NAMES = ("up",)

    def __init__(
        self,
        dim: int,
        *,
        heads: int = 8,
        num_experts: int = 1_000_000,
        num_experts_per_head: int = 16,
        activation: Callable[[], nn.Module] = nn.GELU,
        separate_embed_per_head: bool = False,
        pre_rmsnorm: bool = False,
        non_competing_scores: bool = False,
        dropout: float = 0.0,
        query_source: QuerySource = "hidden",
        query_order: int = 2,
        vocab_size: int | None = None,
        share_tables_with: Self | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        table_dtype: torch.dtype | None = None,
        **routing: Unpack[RouterOptions],
    ) -> None:
        router = Router(
            dim,
            heads=heads,
            num_experts=num_experts,
            num_experts_per_head=num_experts_per_head,
            separate_embed_per_head=separate_embed_per_head,
            non_competing_scores=non_competing_scores,
            device=device,
            dtype=dtype,
            **routing,
        )
        super().__init__(router, pre_rmsnorm)
        self.num_experts = num_experts
        self.activation = build_activation(activation, router.keys)
        self.dropout = nn.Dropout(dropout)
        self.down = self._build_table("down", dim, dim**-0.5, table_dtype, share_tables_with)
        self.up = self._build_table("up", dim, OUTPUT_STD, table_dtype, share_tables_with)
        self.query_source, self.token_features = query_source, None
        if query_source not in ("hidden", "tokens", "both"):
            raise ValueError(f"{query_source=} must be 'hidden', 'tokens' or 'both'")
        if query_source != "hidden":
            if vocab_size is None:
                raise ValueError(f"{query_source=} requires vocab_size")
            check_counts(vocab_size=vocab_size, query_order=query_order)
            self.token_features = TokenFeatures(dim, vocab_size, query_order, device, dtype)
            self.token_context = query_order

    def get_settings(self) -> Settings:
        return super().get_settings() | {"query_source": self.query_source}

    def forward(
        self,
        x: Tensor,
        train_mem_mask: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """Map `[..., dim]` to `[..., dim]`.

        Experts where `train_mem_mask` (`[num_experts]`) is false get no gradient. Tokens where `mask`
        (`[...]`) is false are padding: their output is 0, and they affect neither statistics nor gradients.
        Unless `query_source` is "hidden", `token_ids` is required, as on `NgramExperts`.
        """
        if mask is None and train_mem_mask is None and (y := self._decode_fused(x)) is not None:
            return y
        x, mask = self._prepare_input(x, mask)
        trainable = self._get_trainable_rows(train_mem_mask, x)
        route = self.router(self._compute_router_input(x, token_ids, mask), mask)
        hidden = self.dropout(self.activation(self.down.dot(route.experts, x, trainable)))
        return self.up.sum(route.experts, cast(route.gates * hidden, x.dtype), trainable)

    def _compute_router_input(self, x: Tensor, token_ids: Tensor | None, mask: Tensor | None) -> Tensor:
        if self.token_features is None:
            return x
        features = cast(self.token_features(check_token_ids(token_ids, x), x.shape[-2], mask), x.dtype)
        return features if self.query_source == "tokens" else (features + x) * 0.5**0.5

    def _decode_fused(self, x: Tensor) -> Tensor | None:
        """Return the output from the decoding fast path, or None where that does not apply."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not is_unmodified(self.router, Router):
            return None
        if self.token_context or (router_weights := self.router._get_fused_weights(x)) is None:
            return None
        return decode_peer(x, router_weights, self.norm, self.down, self.activation, self.dropout, self.up)
