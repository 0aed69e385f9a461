"""A dense FFN with retrieved low-rank updates to its weight matrices."""

from collections.abc import Callable
from typing import Self, Unpack

import torch
from torch import Tensor, nn

from peerage.layers.base import OUTPUT_STD, Device, ProductKeyLayer
from peerage.layers.inputs import build_activation
from peerage.layers.linear import Linear
from peerage.layers.router import Router, RouterOptions


class PEERLora(ProductKeyLayer):
    """A bias-free FFN whose two weight matrices each get `lora_k` rank-1 updates, selected per token.

    With gates `g`, it computes `h = dropout(activation(W_in x + Σ g_e (a_in[e] · x) b_in[e]))` and
    `y = W_out h + Σ g_e (a_out[e] · h) b_out[e]`. `forward` takes the arguments of `PEER.forward`.

    ```python
    y = PEERLora(512, num_experts=65_536)(x)      # [..., 512]
    ```

    Args:
        dim: The size of the last dimension of the input and the output.
        expansion_factor: Sets the intermediate size of the FFN to `int(dim * expansion_factor)`.
        num_experts: The number of experts. An expert is one rank-1 update for each matrix.
        heads: The number of router heads. `lora_k` is `heads * num_experts_per_head`.
        num_experts_per_head: The number of experts that each head selects per token.
        activation: The activation's module class, such as `nn.GELU` or `Tilt`.
        pre_rmsnorm: Whether to apply RMSNorm to the input.
        non_competing_scores: Whether the gates are `relu(score)` instead of a softmax within each head.
        dropout: The dropout probability of the intermediate activations `h`.
        share_tables_with: Another `PEERLora` whose tables this layer uses instead of creating new ones.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        table_dtype: The dtype of the tables (default: `dtype`).
        **routing: `dim_key`, `product_key_topk`, `share_keys`, `normalize_keys`, `query_norm` and
            `router_lr_scale`, which are passed to `Router`.

    Shape:
        x: `[..., dim]`.
        train_mem_mask: `[num_experts]`.
        mask: `[...]`.
        output: `[..., dim]`.
    """

    _OUTPUT_TABLE_NAMES = ("b_in", "b_out")

    def __init__(
        self,
        dim: int,
        *,
        expansion_factor: float = 2.0,
        num_experts: int = 1_000_000,
        heads: int = 4,
        num_experts_per_head: int = 4,
        activation: Callable[[], nn.Module] = nn.GELU,
        pre_rmsnorm: bool = False,
        non_competing_scores: bool = False,
        dropout: float = 0.0,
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
            non_competing_scores=non_competing_scores,
            device=device,
            dtype=dtype,
            **routing,
        )
        super().__init__(router, pre_rmsnorm)
        intermediate_size = int(dim * expansion_factor)
        if intermediate_size < 1:
            raise ValueError(f"{expansion_factor=} times {dim=} must be at least 1")
        self.num_experts, self.lora_k = num_experts, heads * num_experts_per_head
        self.activation = build_activation(activation, router.keys)
        self.dropout = nn.Dropout(dropout)
        self.proj_in = Linear(dim, intermediate_size, bias=False, device=device, dtype=dtype)
        self.proj_out = Linear(intermediate_size, dim, bias=False, device=device, dtype=dtype)
        self.a_in = self._build_table("a_in", dim, dim**-0.5, table_dtype, share_tables_with)
        self.b_in = self._build_table("b_in", intermediate_size, OUTPUT_STD, table_dtype, share_tables_with)
        self.a_out = self._build_table(
            "a_out", intermediate_size, intermediate_size**-0.5, table_dtype, share_tables_with
        )
        self.b_out = self._build_table("b_out", dim, OUTPUT_STD, table_dtype, share_tables_with)

    def get_activation_source(self) -> nn.Module:
        return self.a_out  # `activation` belongs to the dense FFN.

    def forward(
        self, x: Tensor, train_mem_mask: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        x, mask = self._prepare_input(x, mask)
        trainable = self._get_trainable_rows(train_mem_mask, x)
        experts, _, gates = self.router(x, mask)
        update = self.b_in.sum(experts, gates * self.a_in.dot(experts, x, trainable), trainable)
        hidden = self.dropout(self.activation(update.add_(self.proj_in(x)))).to(x.dtype)
        update = self.b_out.sum(experts, gates * self.a_out.dot(experts, hidden, trainable), trainable)
        y = update.add_(self.proj_out(hidden))
        return y if mask is None else y.where(mask[..., None], 0)
