"""The process group and the device mesh of a run that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from peerage.utils.collectives import get_world_size

_MAX_DEFAULT_SHARDS = 8  # The number of GPUs that share a node's fast interconnect.


@contextmanager
def join_process_group(device_name: str, timeout: float) -> Iterator[None]:
    """Initialize the default process group if `WORLD_SIZE` exceeds 1. A lost rank raises `OSError`."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    backend = "gloo"
    if device_name.startswith("cuda:"):
        raise ValueError(f"each process selects its own GPU, so pass --device cuda, not {device_name}")
    if device_name in ("auto", "cuda") and torch.cuda.is_available():
        local_rank, gpu_count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpu_count:
            raise ValueError(f"LOCAL_RANK={local_rank} needs its own GPU, but this machine has {gpu_count}")
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise OSError(
            f"lost contact with another process; --resume continues from the last checkpoint ({reason})"
        ) from error
    dist.destroy_process_group()


def get_local_world_size() -> int:
    """Return the number of processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if get_world_size() > 1 else 1


def resolve_shard_count(shards: int | None) -> int:
    """Return `shards`, or by default the largest divisor of the world size up to 8."""
    world_size = get_world_size()
    if shards is None:
        return max(count for count in range(1, _MAX_DEFAULT_SHARDS + 1) if world_size % count == 0)
    if world_size % shards:
        raise ValueError(f"--shards {shards} must divide the number of processes, {world_size}")
    return shards


def create_mesh(device: torch.device, shards: int | None, timeout: float) -> DeviceMesh | None:
    """Return a `(replica, shard)` mesh of all processes, or None in a single process."""
    if get_world_size() == 1:
        return None
    shard_count = resolve_shard_count(shards)
    shape = get_world_size() // shard_count, shard_count
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard"))
    for group in mesh.get_all_groups():  # They do not inherit the default group's timeout.
        group.set_timeout(timedelta(seconds=timeout))
    return mesh
