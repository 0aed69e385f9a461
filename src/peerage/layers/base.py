"""The base class of the layers that consist of a router and tables."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from peerage.layers.inputs import check_input, check_input_shape, to_boolean_mask
from peerage.layers.modules import reset_children
from peerage.layers.norms import RMSNorm
from peerage.layers.router import BaseRouter, Router
from peerage.layers.settings import ModuleWithSettings, Settings, describe_activation
from peerage.ops import cast, get_activation_dtype
from peerage.tables import Table
from peerage.utils.arguments import check_counts

type Device = torch.device | str | None

# The initial standard deviation of an output table. It is small so that a layer's output starts near 0.
OUTPUT_STD = 0.02


class RoutedLayer(ModuleWithSettings):
    """A layer that consists of a router and the tables whose rows the router selects."""

    router: BaseRouter
    # The number of token IDs, up to the current one, that routing reads. If it is 0, the layer takes none.
    token_context = 0
    _OUTPUT_TABLE_NAMES: tuple[str, ...] = ()

    def __init__(self, dim: int, router: BaseRouter, pre_rmsnorm: bool, reference_tensor: Tensor) -> None:
        """The parameters are created on the device and in the dtype of `reference_tensor`."""
        super().__init__()
        check_counts(dim=dim)
        self.dim, self.heads = dim, router.heads
        device, dtype = self._initial_device_and_dtype = reference_tensor.device, reference_tensor.dtype
        self.norm = RMSNorm(dim, device=device, dtype=dtype) if pre_rmsnorm else None
        self.router = router
        self.register_load_state_dict_pre_hook(_reject_peer_pytorch_state_dict)

    def get_settings(self) -> Settings:
        activation = describe_activation(self.activation) if hasattr(self, "activation") else {}
        return {"pre_rmsnorm": self.norm is not None, **activation}

    def reset_parameters(self) -> None:
        """Reinitialize all parameters, for example after `to_empty`."""
        reset_children(self)

    @property
    def output_tables(self) -> list[Table]:
        """The tables of the experts' output vectors. While they are zero, the experts contribute 0."""
        return [getattr(self, name) for name in self._OUTPUT_TABLE_NAMES]

    def get_activation_source(self) -> nn.Module | None:
        """Return the submodule whose output is the experts' activations, `[..., heads * k]`, if any."""
        return getattr(self, "activation", None)

    def _build_table(
        self, name: str, width: int, std: float, dtype: torch.dtype | None, share_tables_with: Self | None
    ) -> Table:
        """Return a new table with one row per expert, or the table `name` of `share_tables_with`."""
        num_rows, (device, default_dtype) = self.router.num_rows, self._initial_device_and_dtype
        if share_tables_with is None:
            return Table(num_rows, width, std=std, device=device, dtype=dtype or default_dtype)
        table = getattr(share_tables_with, name, None)
        if not isinstance(table, Table):
            raise TypeError(
                f"share_tables_with must be a {type(self).__name__}, not {type(share_tables_with).__name__}"
            )
        table_device = device if table.is_offloaded else table.weight.device
        actual = table.num_rows, table.width, table.weight.dtype, table_device
        expected = num_rows, width, dtype or table.weight.dtype, device
        if actual != expected:
            raise ValueError(
                f"share_tables_with.{name} has (num_rows, width, dtype, device)={actual}, "
                f"expected {expected}: build both layers with the same sizes, table dtype and device"
            )
        return table

    def _check_input(self, x: Tensor) -> None:
        check_input_shape(x, self.dim)

    def _prepare_input(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Validate `x`, zero its padding, normalize it, and cast it to the autocast dtype if enabled."""
        self._check_input(x)
        if mask is not None:
            mask = to_boolean_mask("mask", mask, x.shape[:-1], x.device)
            x = x.where(mask[..., None], 0)
        if (norm := self.norm) is not None:
            x = norm(x)
        return cast(x, get_activation_dtype(x)), mask

    def _get_trainable_rows(self, train_mem_mask: Tensor | None, x: Tensor) -> Tensor | None:
        """Expand `train_mem_mask` from one entry per expert to one entry per table row."""
        if train_mem_mask is None:
            return None
        router = self.router
        trainable = to_boolean_mask("train_mem_mask", train_mem_mask, (router.num_experts,), x.device)
        return trainable.repeat(router.num_rows // router.num_experts)


class ProductKeyLayer(RoutedLayer):
    """A layer whose router is a product-key `Router`."""

    router: Router
    # Maps an argument name of `Router` to this layer's name for it, where they differ.
    ROUTER_ARGUMENT_NAMES: ClassVar[dict[str, str]] = {}

    def __init__(self, router: Router, pre_rmsnorm: bool = False) -> None:
        super().__init__(router.dim, router, pre_rmsnorm, router.keys)

    def _check_input(self, x: Tensor) -> None:
        check_input(x, self.router.query.weight)


def _reject_peer_pytorch_state_dict(
    layer: nn.Module, state_dict: Mapping[str, Any], prefix: str, *args: Any
) -> None:
    if f"{prefix}to_queries.0.weight" in state_dict:
        raise RuntimeError(
            "state_dict was saved by peer-pytorch, which does not record the gating settings: "
            "load it with peerage.from_peer_pytorch(state_dict, **constructor_arguments)"
        )
