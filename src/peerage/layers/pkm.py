"""Product-key memory (Lample et al., 2019), and its gated form, Memory+ (Berges et al., 2024)."""

from typing import ClassVar, Self, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from peerage.layers.base import OUTPUT_STD, Device, ProductKeyLayer
from peerage.layers.linear import Linear
from peerage.layers.router import Router, RouterOptions
from peerage.utils.arguments import rename_arguments


class PKM(ProductKeyLayer):
    """Product-key memory: `y = Σ gate(score_e) · values[e]`, summed over each head's top-k values.

    `forward` takes the arguments of `PEER.forward`.

    ```python
    first = PKM(512, gated=True)
    second = PKM(512, gated=True, share_tables_with=first)
    y = second(first(x))      # [..., 512]
    ```

    Args:
        dim: The size of the last dimension of the input and the output.
        heads: The number of router heads.
        num_values: The number of rows in the value table.
        topk: The number of values that each head selects per token.
        gated: Whether to return `W_2 (y ⊙ silu(W_1 x))`, as in Memory+, instead of `y`.
        pre_rmsnorm: Whether to apply RMSNorm to the input.
        non_competing_scores: Whether the gates are `relu(score)` instead of a softmax within each head.
        dropout: The dropout probability of the gates.
        share_tables_with: Another `PKM` whose value table this layer uses instead of creating a new one.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        table_dtype: The dtype of the value table (default: `dtype`).
        **routing: `dim_key`, `product_key_topk`, `share_keys`, `normalize_keys`, `query_norm` and
            `router_lr_scale`, which are passed to `Router`.

    Shape:
        x: `[..., dim]`.
        train_mem_mask: `[num_values]`.
        mask: `[...]`.
        output: `[..., dim]`.
    """

    _OUTPUT_TABLE_NAMES = ("values",)

    ROUTER_ARGUMENT_NAMES: ClassVar[dict[str, str]] = {
        "num_experts": "num_values",
        "num_experts_per_head": "topk",
    }

    def __init__(
        self,
        dim: int,
        *,
        heads: int = 4,
        num_values: int = 1_000_000,
        topk: int = 32,
        gated: bool = False,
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
                num_experts=num_values,
                num_experts_per_head=topk,
                non_competing_scores=non_competing_scores,
                device=device,
                dtype=dtype,
                **routing,
            )
        super().__init__(router, pre_rmsnorm)
        self.num_values = num_values
        self.dropout = torch.nn.Dropout(dropout)
        self.values = self._build_table("values", dim, OUTPUT_STD, table_dtype, share_tables_with)
        self.proj_gate = Linear(dim, dim, bias=False, device=device, dtype=dtype) if gated else None
        self.proj_out = Linear(dim, dim, bias=False, device=device, dtype=dtype) if gated else None

    def forward(
        self, x: Tensor, train_mem_mask: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        x, mask = self._prepare_input(x, mask)
        route = self.router(x, mask)
        y = self.values.sum(
            route.experts, self.dropout(route.gates), self._get_trainable_rows(train_mem_mask, x)
        )
        if self.proj_gate is None or self.proj_out is None:
            return y
        return self.proj_out(y * F.silu(self.proj_gate(x)))
