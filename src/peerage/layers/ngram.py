"""Single-neuron experts that are selected by token n-grams."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from peerage.layers.activations import Tilt
from peerage.layers.base import Device, RoutedLayer
from peerage.layers.inputs import build_activation
from peerage.layers.ngram_router import NgramRouter
from peerage.layers.token_windows import check_token_ids
from peerage.ops import cast

_INITIAL_STD = 0.001  # An n-gram that training never saw should contribute almost nothing.


class NgramExperts(RoutedLayer):
    """PEER's single-neuron experts, selected by an `NgramRouter`.

    `y = Σ gate · activation(down[e] · x) · up[e]`, summed over the expert `e` of each order. An n-gram always
    selects the same expert, so the expert learns from its first occurrence on.

    ```python
    layer = NgramExperts(512, num_experts=65_536, pre_rmsnorm=True)
    x = x + layer(x, token_ids)      # x: [batch, length, 512], token_ids: [batch, length]
    ```

    Args:
        dim: The size of the last dimension of the input and the output.
        num_experts: The number of experts.
        orders: The n-gram lengths. A token uses one expert for each.
        seed: Selects the hashes. Give each layer of a model its own.
        activation: The activation's module class. With None, the layer has no `down` table and ignores the
            values of `x`, which makes it a hashed n-gram embedding.
        pre_rmsnorm: Whether to apply RMSNorm to the input.
        share_tables_with: Another `NgramExperts` whose tables this layer uses instead of creating new ones.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        table_dtype: The dtype of the tables (default: `dtype`).

    Shape:
        x: `[..., length, dim]`.
        token_ids: `[..., past + length]`.
        train_mem_mask: `[num_experts]`.
        mask: `[..., length]`.
        output: `[..., length, dim]`.
    """

    router: NgramRouter
    _OUTPUT_TABLE_NAMES = ("up",)

    def __init__(
        self,
        dim: int,
        *,
        num_experts: int = 1_000_000,
        orders: Sequence[int] = (1, 2, 3),
        seed: int = 0,
        activation: Callable[[], nn.Module] | None = Tilt,
        pre_rmsnorm: bool = False,
        share_tables_with: Self | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        table_dtype: torch.dtype | None = None,
    ) -> None:
        router = NgramRouter(num_experts=num_experts, orders=orders, seed=seed)
        # accelerate's `init_empty_weights` moves only registered parameters to the meta device.
        reference_tensor = nn.ParameterList([torch.empty(0, device=device, dtype=dtype)])[0]
        super().__init__(dim, router, pre_rmsnorm, reference_tensor)
        self.num_experts, self.token_context = num_experts, max(router.orders)
        self.down = None
        if activation is not None:
            self.activation = build_activation(activation, reference_tensor)
            self.down = self._build_table("down", dim, _INITIAL_STD, table_dtype, share_tables_with)
        self.up = self._build_table("up", dim, _INITIAL_STD, table_dtype, share_tables_with)

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor,
        train_mem_mask: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Map `[..., length, dim]` to the same shape. `train_mem_mask` and `mask` are as on `PEER`.

        The last `length` positions of `token_ids` correspond to `x`. In cached decoding, pass at least
        `token_context - 1` earlier IDs before them. No n-gram extends across a negative ID or padding.
        """
        x, mask = self._prepare_input(x, mask)
        trainable = self._get_trainable_rows(train_mem_mask, x)
        experts, _, weights = self.router(check_token_ids(token_ids, x), mask, length=x.shape[-2])
        if self.down is not None:
            weights = weights * self.activation(self.down.dot(experts, x, trainable))
        return self.up.sum(experts, cast(weights, x.dtype), trainable)
