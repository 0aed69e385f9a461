"""Attention whose keys and values are retrieved from tables."""

import math
from typing import ClassVar, Self, Unpack

import torch
from torch import Tensor

from peerage.layers.attention import KVCache, compute_attention
from peerage.layers.base import Device, ProductKeyLayer
from peerage.layers.inputs import check_input, to_boolean_mask
from peerage.layers.linear import Linear
from peerage.layers.router import Router, RouterOptions
from peerage.layers.settings import Settings
from peerage.utils.arguments import rename_arguments


class PKAttention(ProductKeyLayer):
    """Multi-head attention whose keys and values are retrieved from tables.

    In each head, a token's key and value are gate-weighted sums of `key_value_pk_topk` table rows.

    ```python
    y = PKAttention(256, num_key_values=10_000)(x)      # [..., sequence, 256]
    ```

    Args:
        dim: The size of the last dimension of the input and the output, and the size of each head.
        causal: Whether a token attends only to itself and earlier tokens.
        heads: The number of attention heads, each of which has one router head.
        num_key_values: The number of rows per head in the key table and in the value table.
        key_value_pk_topk: The number of rows that each head selects per token.
        product_keys: The number of sub-key sets.
        pre_rmsnorm: Whether to apply RMSNorm to the input.
        non_competing_scores: Whether the gates are `relu(score)` instead of a softmax within each head.
        dropout: The dropout probability of the attention weights.
        share_tables_with: Another `PKAttention` whose tables this layer uses instead of creating new ones.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        table_dtype: The dtype of the tables (default: `dtype`).
        **routing: `dim_key`, `product_key_topk`, `share_keys`, `normalize_keys`, `query_norm` and
            `router_lr_scale`, which are passed to `Router`.

    Shape:
        x: `[..., sequence, dim]`.
        mask: `[..., sequence]`.
        output: `[..., sequence, dim]`.
    """

    ROUTER_ARGUMENT_NAMES: ClassVar[dict[str, str]] = {
        "num_experts": "num_key_values",
        "num_experts_per_head": "key_value_pk_topk",
    }

    def __init__(
        self,
        dim: int,
        *,
        causal: bool = True,
        heads: int = 8,
        num_key_values: int = 1_000_000,
        key_value_pk_topk: int = 16,
        product_keys: int = 2,
        pre_rmsnorm: bool = False,
        non_competing_scores: bool = False,
        dropout: float = 0.0,
        share_tables_with: Self | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        table_dtype: torch.dtype | None = None,
        **routing: Unpack[RouterOptions],
    ) -> None:
        with rename_arguments(self.ROUTER_ARGUMENT_NAMES):
            router = Router(
                dim,
                heads=heads,
                num_experts=num_key_values,
                num_experts_per_head=key_value_pk_topk,
                product_keys=product_keys,
                separate_embed_per_head=True,
                non_competing_scores=non_competing_scores,
                device=device,
                dtype=dtype,
                **routing,
            )
        super().__init__(router, pre_rmsnorm)
        if not 0 <= dropout <= 1:
            raise ValueError(f"{dropout=} must be from 0 to 1")
        self.causal, self.num_key_values, self.dropout = causal, num_key_values, dropout
        self.proj_query = Linear(dim, heads * dim, bias=False, device=device, dtype=dtype)
        self.proj_out = Linear(heads * dim, dim, bias=False, device=device, dtype=dtype)
        self.keys = self._build_table("keys", dim, 1.0, table_dtype, share_tables_with)
        self.values = self._build_table("values", dim, 1.0, table_dtype, share_tables_with)

    def get_settings(self) -> Settings:
        return super().get_settings() | {"causal": self.causal}

    def forward(self, x: Tensor, mask: Tensor | None = None, *, cache: KVCache | None = None) -> Tensor:
        """Map `[..., sequence, dim]` to the same shape, also attending to the past positions in `cache`.

        Tokens where `mask` (`[..., sequence]`) is false are masked as keys. A query whose keys are all masked
        outputs 0.
        """
        check_input(x, self.proj_query.weight)
        mask = to_boolean_mask("mask", mask, x.shape[:-1], x.device)
        # A masked token is still a query. A non-finite one is zeroed, or it would make every gradient NaN.
        x, _ = self._prepare_input(x, None if mask is None else mask | x.isfinite().all(dim=-1))
        if x.dim() < 2:
            raise ValueError(f"x has shape {list(x.shape)}, expected [..., sequence, {self.dim}]")
        batch_size, length = math.prod(x.shape[:-2]), x.shape[-2]
        route = self.router(x, mask)
        rows, gates = (
            tensor.view(batch_size, length, self.heads, self.router.k)
            for tensor in (route.experts, route.gates)
        )
        queries = self.proj_query(x).view(batch_size, length, self.heads, self.dim)
        keys, values = self.keys.sum(rows, gates), self.values.sum(rows, gates)
        mask = None if mask is None else mask.reshape(batch_size, length)
        dropout = self.dropout if self.training else 0.0
        attention_output = compute_attention(
            queries, keys, values, mask, causal=self.causal, dropout=dropout, cache=cache
        )
        return self.proj_out(attention_output.reshape(*x.shape[:-1], self.heads * self.dim))
