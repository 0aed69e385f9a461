"""The assignment of a table's columns to ranks."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from peerage.tables.load_checks import SHARDED_SAVE_ADVICE
from peerage.utils.collectives import RankGroup


class PickleGuard:
    """An attribute that makes `torch.save` of its owner raise, because the owner holds only one shard."""

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(f"pickling a sharded table would save only one shard: {SHARDED_SAVE_ADVICE}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


# An asynchronous distributed checkpoint may pass each rank's shard to a subprocess.
ForkingPickler.register(PickleGuard, lambda guard: (PickleGuard, ()))


class ShardLayout:
    """The layout of a `[num_rows, width]` table: split by columns in `shards`, replicated in `replicas`."""

    def __init__(self, mesh: DeviceMesh, num_rows: int, width: int) -> None:
        if mesh.ndim > 2:
            raise ValueError(f"mesh has {mesh.ndim} dimensions, expected (shards,) or (replicas, shards)")
        named_dims = [dim for dim, name in enumerate(mesh.mesh_dim_names or ()) if "shard" in name]
        shard_dim = named_dims[0] if named_dims else mesh.ndim - 1
        self._pickle_guard = PickleGuard()
        self.mesh, self.num_rows, self.width = mesh, num_rows, width
        self.shards = RankGroup(mesh.get_group(shard_dim), mesh.device_type)
        self.replicas = RankGroup(mesh.get_group(1 - shard_dim) if mesh.ndim == 2 else None, mesh.device_type)
        self.placements = [Shard(1) if dim == shard_dim else Replicate() for dim in range(mesh.ndim)]

        # As in DTensor, the last shards may be narrower or empty.
        max_width = -(-width // self.shards.size)
        self.widths = [max(min(max_width, width - rank * max_width), 0) for rank in range(self.shards.size)]
        self.first_column = sum(self.widths[: self.shards.rank])
        self.local_width = self.widths[self.shards.rank]

    def to_dtensor(self, columns: Tensor) -> DTensor:
        """Return the full table as a DTensor whose local shard is `columns`."""
        shape = torch.Size([self.num_rows, self.width])
        return DTensor.from_local(columns, self.mesh, self.placements, shape=shape, stride=(self.width, 1))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
