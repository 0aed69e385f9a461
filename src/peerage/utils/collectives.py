"""Collective operations, for ranks that may hold unequal amounts of data. They also work in one process."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class RankGroup:
    """The ranks of `process_group`, or this process alone if it is None.

    Integers are exchanged as tensors on `device_type`.
    """

    def __init__(self, process_group: "dist.ProcessGroup | None", device_type: str = "cpu") -> None:
        self.process_group, self.device_type = process_group, device_type
        self.size = 1 if process_group is None else process_group.size()
        self.rank = 0 if process_group is None else process_group.rank()

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def all_to_all(self, chunks: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send `chunks[i]` to rank `i` and receive a tensor of `shapes[i]` from it. Differentiable."""
        if self.size == 1:
            return list(chunks)
        send_sizes, receive_sizes = (
            [chunk.numel() for chunk in chunks],
            [math.prod(shape) for shape in shapes],
        )
        sent = torch.cat([chunk.flatten() for chunk in chunks])
        received = _AllToAll.apply(sent, send_sizes, receive_sizes, self.process_group)
        return [
            chunk.view(*shape) for chunk, shape in zip(received.split(receive_sizes), shapes, strict=True)
        ]

    def all_gather(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        """Concatenate the ranks' tensors along dimension 0, in which rank `i` has `lengths[i]` entries."""
        shapes = [(length, *tensor.shape[1:]) for length in lengths]
        return torch.cat(self.all_to_all([tensor] * self.size, shapes))

    def all_gather_indices(self, indices: Tensor, lengths: Sequence[int], num_rows: int) -> Tensor:
        """`all_gather` for row indices, which are sent as int32 if they fit. An invalid one stays invalid."""
        narrowed = indices.clamp(-2, num_rows).int() if num_rows < 2**31 else indices
        return self.all_gather(narrowed, lengths).long()

    def all_gather_int(self, value: int) -> list[int]:
        """Return each rank's `value`."""
        if self.size == 1:
            return [value]
        values = [value * (rank == self.rank) for rank in range(self.size)]
        return self.all_reduce_(torch.tensor(values, device=self.device_type)).tolist()

    def all_agree(self, *values: object) -> bool:
        """Return whether `values` has the same `repr` on every rank."""
        return len(set(self.all_gather_int(zlib.crc32(repr(values).encode())))) == 1

    def barrier(self) -> None:
        """Wait for every rank. On the CPU, this does not wait for a GPU."""
        self.all_gather_int(0)

    def get_local_batch(self, batch: Tensor) -> Tensor:
        """Return this rank's part of a batch that every rank holds."""
        return batch.tensor_split(self.size)[self.rank]


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_world() -> RankGroup:
    """Return the group of all processes."""
    return RankGroup(dist.group.WORLD if is_distributed() else None)


def get_world_size() -> int:
    return get_world().size


def is_main_process() -> bool:
    """Return whether this is the one process that writes files and prints."""
    return get_world().rank == 0


def all_reduce_with_grad(tensor: Tensor, process_group: "dist.ProcessGroup | None" = None) -> Tensor:
    """Return the differentiable sum of `tensor` over `process_group`, by default over all processes."""
    return _AllReduce.apply(tensor, process_group) if is_distributed() else tensor


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.process_group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sent: Tensor, send_sizes: list[int], receive_sizes: list[int], process_group: Any
    ) -> Tensor:
        ctx.reverse_arguments = receive_sizes, send_sizes, process_group
        received = sent.new_empty(sum(receive_sizes))
        dist.all_to_all_single(received, sent.contiguous(), receive_sizes, send_sizes, process_group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.reverse_arguments), None, None, None
