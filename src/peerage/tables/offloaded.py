"""Tables that stay in host memory while the rest of their model is on an accelerator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from peerage.ops.hugepages import prefer_huge_pages
from peerage.tables.quantized import QuantizedTable
from peerage.tables.table import Table, get_named_tables
from peerage.utils.torch_compat import ConvertingModule


class OffloadedTable(Table, ConvertingModule):
    """A table that gathers on the CPU, and returns the result on the device of its operand.

    Autograd reverses the transfers, so the gradient's factors and the row update are on the CPU too.
    """

    is_offloaded = True

    def forward(self, op: Any, rows: Tensor, operand: Tensor, trainable: Tensor | None) -> Tensor:
        if not _is_on_host(self.weight):
            raise RuntimeError(
                f"the weight of an offloaded table was replaced with one on {self.weight.device}: "
                "call peerage.offload_tables again, and do not shard the table"
            )
        host = self.weight.device
        trainable = trainable.to(host) if trainable is not None and torch.is_grad_enabled() else None
        return super().forward(op, rows.to(host), operand.to(host), trainable).to(operand.device)

    def configure_replacement(self, replacement: Table) -> Table:
        return offload_tables(super().configure_replacement(replacement))

    def convert_tensor(self, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Return `convert(tensor)`, except that a result for an accelerator is on the CPU."""
        probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        if _is_on_host(probe):
            return convert(tensor)
        if tensor.is_meta:  # Only `to_empty` converts a meta tensor.
            return torch.empty_like(tensor, device="cpu")
        return tensor.to("cpu", probe.dtype)


class OffloadedQuantizedTable(OffloadedTable, QuantizedTable):
    """A `QuantizedTable` that gathers on the CPU."""


_OFFLOADED_CLASSES = {Table: OffloadedTable, QuantizedTable: OffloadedQuantizedTable}


def offload_tables[Model: nn.Module](model: Model) -> Model:
    """Keep the tables of `model` in host memory, in place, and return `model`.

    `to`, `cuda` and `to_empty` then move only the other parameters. The CPU reads and updates the tables'
    rows, so only indices and activations are transferred. The state dict is unchanged.

    ```python
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = peerage.offload_tables(peerage.PEER(64, num_experts=4096)).to(device)
    y = layer(torch.randn(8, 64, device=device))  # [8, 64], on `device`
    ```

    Args:
        model: Any module, on any device. Its tables must be unsharded, unpruned and unparametrized. Shared
            tables stay shared, and memory-mapped tables stay mapped.
    """
    tables = get_named_tables(model)
    for name, table in tables.items():
        if table.is_sharded:
            raise ValueError("a table cannot be both sharded and offloaded: use shard or offload_tables")
        table.check_plain_weight(name)
        if not table.is_offloaded and type(table) not in _OFFLOADED_CLASSES:
            raise TypeError(f"{name} belongs to a {type(table).__name__}, which cannot be offloaded")
    for table in tables.values():
        if not _is_on_host(table.weight):
            prefer_huge_pages(table.cpu().weight)
        # The module keeps its identity, and thus its hooks, its prefetcher and the layers that share it.
        table.__class__ = _OFFLOADED_CLASSES.get(type(table), type(table))
    return model


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_meta
