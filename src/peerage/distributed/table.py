"""Column-sharded tables. Each rank stores a slice of every row, so the load is balanced for any routing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_tensor

from peerage import ops
from peerage.distributed.chunks import SequencePaddingHooks
from peerage.distributed.gradient import average_over_ranks
from peerage.distributed.layout import PickleGuard, ShardLayout
from peerage.layers import ChunkedPEER
from peerage.ops.hugepages import prefer_huge_pages
from peerage.serialization.tensor_file import StreamedTensor, compute_rows_per_slice
from peerage.tables import QuantizedTable, Table, get_named_tables, replace_tables
from peerage.tables.initialization import draw_seed, fill_normal
from peerage.utils.torch_compat import exclude_from_ddp


def shard[Model: nn.Module](model: Model, mesh: DeviceMesh) -> Model:
    """Shard the tables of `model` by columns over `mesh`, in place, and return `model`.

    Each `[num_rows, width]` weight becomes a DTensor whose local shard has at most `ceil(width / shards)`
    columns. Its gradient is the mean over all ranks. All ranks must then make the same calls, but may pass
    different numbers of tokens. Create the optimizer after this call.

    ```python
    mesh = init_device_mesh("cpu", (2, 2))  # (replicas, shards), for torchrun --nproc-per-node 4
    layer = peerage.shard(peerage.PEER(64, num_experts=65_536), mesh)
    model = DistributedDataParallel(layer)  # DDP synchronizes the other parameters.
    ```

    Args:
        model: The module that DDP or FSDP2 will wrap. It may be on the meta device, or have no tables.
        mesh: A device mesh of one or two dimensions. The tables are sharded along the dimension whose name
            contains "shard", or else the last one, and replicated along the other.
    """
    # A model without tables is accepted, so that a dense baseline can use the same training script.
    if get_named_tables(model) or isinstance(model, Table):
        replace_tables(model, lambda table: ShardedTable(table, mesh))
    for module in model.modules():
        if isinstance(module, ChunkedPEER):
            SequencePaddingHooks(module, ShardLayout(mesh, 1, 1))
    exclude_from_ddp(model, get_named_tables(model))  # DDP needs every name of a shared table.
    return model


class ShardedTable(Table):
    """A table of which each rank gathers its local columns for the tokens of its entire shard group.

    The communication volume therefore depends on the token count, not on `num_rows`.
    """

    def __init__(self, table: Table, mesh: DeviceMesh) -> None:
        if table.is_offloaded or isinstance(table, QuantizedTable) or table.is_sharded:
            raise ValueError("a table that is offloaded, quantized or already sharded cannot be sharded")
        super().__init__(table.num_rows, table.width, std=table.std, device="meta")
        self.layout, self.dense_grad = ShardLayout(mesh, table.num_rows, table.width), table.dense_grad
        source = table.weight.detach()
        if source.is_meta:
            columns = source.new_empty(table.num_rows, self.layout.local_width)
        else:  # As in DDP, the values come from rank 0.
            columns = source.new_empty(table.num_rows, self.layout.local_width, device=mesh.device_type)
            prefer_huge_pages(columns)
            rows_per_slice = compute_rows_per_slice(source.shape)
            for local_slice, rows in zip(
                columns.split(rows_per_slice), source.split(rows_per_slice), strict=True
            ):
                local_slice.copy_(distribute_tensor(rows.clone(), mesh, self.layout.placements).to_local())
        self.weight = nn.Parameter(self.layout.to_dtensor(columns), table.weight.requires_grad)
        self.register_state_dict_post_hook(_forbid_pickling_shard)

    @property
    def columns(self) -> Tensor:
        """This rank's shard of the weight, detached."""
        return self.weight.detach().to_local()  # type: ignore[attr-defined]

    def reset_parameters(self) -> None:
        """Initialize this rank's columns to those of the unsharded table that rank 0 would initialize."""
        if self.weight.is_meta:
            return
        layout = self.layout
        seed = draw_seed().to(self.weight.device) * (layout.shards.rank == layout.replicas.rank == 0)
        layout.replicas.all_reduce_(layout.shards.all_reduce_(seed))
        fill_normal(self.columns, self.std, int(seed), self.width, layout.first_column)

    def stream_weight(self) -> StreamedTensor:
        """Stream the full table to rank 0. All ranks of the first shard group must consume the slices."""
        shards = self.layout.shards

        def gather_slices() -> Iterator[Tensor]:
            for local_slice in self.columns.split(compute_rows_per_slice(self.weight.shape)):
                send_chunks = [local_slice if rank == 0 else local_slice[:0] for rank in range(shards.size)]
                shapes = [(len(local_slice) * (shards.rank == 0), width) for width in self.layout.widths]
                yield torch.cat(shards.all_to_all(send_chunks, shapes), dim=1)

        return StreamedTensor(
            self.weight.dtype,
            tuple(self.weight.shape),
            gather_slices() if self.layout.replicas.rank == 0 else (),
        )

    def _get_local_weight(self) -> Tensor:
        return _ToLocalColumns.apply(self.weight, self.layout)

    @torch.compiler.disable  # The ranks' token counts are read on the host.
    def _gather(self, op: Any, rows: Tensor, operand: Tensor, trainable: Tensor | None) -> Tensor:
        output = self._gather_in_group(op, ops.flatten_tokens(rows), ops.flatten_tokens(operand), trainable)
        return ops.unflatten_tokens(output, rows.shape[:-1])

    def _gather_in_group(self, op: Any, rows: Tensor, operand: Tensor, trainable: Tensor | None) -> Tensor:
        layout, (token_count, pair_count) = self.layout, rows.shape
        shards, token_counts = layout.shards, layout.shards.all_gather_int(token_count)
        rows = shards.all_gather_indices(rows, token_counts, self.num_rows)
        if op is ops.gather_dot:
            shapes = [(count, layout.local_width) for count in token_counts]
            vectors = torch.cat(shards.all_to_all(operand.split(layout.widths, dim=1), shapes))
            partial_dots = super()._gather(op, rows, vectors, trainable).split(token_counts)
            received = shards.all_to_all(partial_dots, [(token_count, pair_count)] * shards.size)
            return torch.stack(received).sum(dim=0).to(operand.dtype)
        coefs = shards.all_gather(operand, token_counts)
        sums = super()._gather(op, rows, coefs, trainable).split(token_counts)
        return torch.cat(shards.all_to_all(sums, [(token_count, width) for width in layout.widths]), dim=1)


def _forbid_pickling_shard(table: ShardedTable, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    if table.layout.shards.size > 1 and (weight := state_dict[f"{prefix}weight"]) is not table.weight:
        weight.pickle_guard = PickleGuard()  # Pickle saves a tensor's attributes.


class _ToLocalColumns(torch.autograd.Function):
    """`DTensor.to_local`, whose backward pass averages the gradient over all ranks."""

    @staticmethod
    def forward(ctx: Any, weight: Any, layout: ShardLayout) -> Tensor:
        ctx.layout = layout
        return weight.to_local().detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return average_over_ranks(grad, ctx.layout), None
