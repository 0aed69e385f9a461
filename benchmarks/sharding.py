"""Measure the communication volume and step time of one PEER layer, with sharded tables and with DDP alone.

    python benchmarks/sharding.py

The byte counts come from the loopback interface and include headers, so no other process should be using it.
"""

import os
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from harness import Table, record_table
from torch.distributed.device_mesh import init_device_mesh

import peerage

WARMUP_STEP_COUNT, TIMED_STEP_COUNT = 2, 5


class ShardingCase(NamedTuple):
    replicas: int
    shards: int  # With 0, the tables are not sharded, and DDP all-reduces their dense gradients.
    num_experts: int = 1_000_000
    dim: int = 256
    tokens_per_rank: int = 1024
    rows_per_token: int = 128
    itemsize: int = 4

    @property
    def world_size(self) -> int:
        return self.replicas * max(self.shards, 1)

    @property
    def label(self) -> str:
        if not self.shards:
            return f"DDP, {self.replicas} processes"
        return f"{self.shards} shards" + f" × {self.replicas} replicas" * (self.replicas > 1)


MEASURED_CASES = [
    ShardingCase(replicas=2, shards=0),
    ShardingCase(replicas=1, shards=2),
    ShardingCase(replicas=1, shards=2, num_experts=2000**2),
    ShardingCase(replicas=1, shards=3),
    ShardingCase(replicas=1, shards=4),
    ShardingCase(replicas=2, shards=2),
]
PROJECTED_CASES = [
    ShardingCase(replicas, 8, num_experts, dim=1024, tokens_per_rank=16_384, itemsize=2)
    for replicas, num_experts in ((1, 10**6), (8, 10**7), (64, 10**6), (64, 10**8))
]


def predict_table_traffic(case: ShardingCase) -> float:
    """Return the bytes that a rank sends per step for a PEER layer's two tables. See docs/scaling.md."""
    replicas, shards, num_experts, dim, tokens, rows_per_token, itemsize = case
    dense_grad_bytes = 2 * (replicas - 1) / replicas * num_experts * dim / max(shards, 1) * itemsize
    if not shards:
        return 2 * dense_grad_bytes
    gather_bytes = (shards - 1) * tokens * (rows_per_token * (4 + 2 * itemsize) + 2 * dim / shards * itemsize)
    factored_grad_bytes = (replicas - 1) * shards * tokens * (8 * rows_per_token + dim / shards * itemsize)
    row_count = num_experts
    if factored_grad_bytes <= dense_grad_bytes:
        row_count = min(case.world_size * tokens * rows_per_token, num_experts)
    second_moment_bytes = 2 * (shards - 1) / shards * row_count * 4
    return 2 * (gather_bytes + min(factored_grad_bytes, dense_grad_bytes) + second_moment_bytes)


def get_loopback_bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def run_rank(rank: int, case: ShardingCase, store_directory: str, result_queue: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_directory}/store", rank=rank, world_size=case.world_size)
    layer = peerage.PEER(case.dim, num_experts=case.num_experts, dim_key=64, device="meta")
    if case.shards:
        peerage.shard(layer, init_device_mesh("cpu", (case.replicas, case.shards)))
    layer.to_empty(device="cpu").reset_parameters()
    model = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True)
    optimizer, step_seconds, sent_bytes = peerage.RowAdamW(layer.parameters()), [], []
    torch.manual_seed(rank)
    for _ in range(WARMUP_STEP_COUNT + TIMED_STEP_COUNT):
        x = torch.randn(case.tokens_per_rank, case.dim, requires_grad=True)
        initial_bytes = get_loopback_bytes_sent()
        dist.barrier()
        start_time = time.perf_counter()
        model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        step_seconds.append(time.perf_counter() - start_time)
        sent_bytes.append((get_loopback_bytes_sent() - initial_bytes) / case.world_size)
    tables, dense_parameters = peerage.split_parameters(layer)
    table_bytes = sum((table.to_local() if case.shards else table).nbytes for table in tables)
    dense_bytes = sum(param.nbytes for param in dense_parameters)
    predicted_bytes = predict_table_traffic(case) + 2 * (case.world_size - 1) / case.world_size * dense_bytes
    if rank == 0:
        medians = (statistics.median(values[WARMUP_STEP_COUNT:]) for values in (sent_bytes, step_seconds))
        result_queue.put((table_bytes, predicted_bytes, *medians))
    dist.destroy_process_group()


def measure_traffic() -> Table:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    result_queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
    table = [["", "experts", "tables per rank (MB)", "sent per rank (MB)", "predicted (MB)", "step (ms)"]]
    for case in MEASURED_CASES:
        with tempfile.TemporaryDirectory() as store_directory:
            torch.multiprocessing.spawn(run_rank, (case, store_directory, result_queue), case.world_size)
        table_bytes, predicted_bytes, sent_bytes, step_seconds = result_queue.get()
        table.append(
            [
                case.label,
                f"{case.num_experts:,}",
                f"{table_bytes / 1e6:,.0f}",
                f"{sent_bytes / 1e6:,.1f}",
                f"{predicted_bytes / 1e6:,.1f}",
                f"{1e3 * step_seconds:,.0f}",
            ]
        )
    return table


def project_traffic() -> Table:
    table = [["", "experts", "tables per rank (GB)", "sent per rank (GB)", "sent with DDP alone (GB)"]]
    for case in PROJECTED_CASES:
        byte_counts = (
            # Two tables, with 8 bytes of optimizer state per row.
            2 * case.num_experts * (case.dim / case.shards * case.itemsize + 8),
            predict_table_traffic(case),
            predict_table_traffic(case._replace(replicas=case.world_size, shards=0)),
        )
        cells = (f"{byte_count / 1e9:,.1f}" for byte_count in byte_counts)
        table.append([f"{case.world_size} GPUs", f"{case.num_experts:,}", *cells])
    return table


def main() -> None:
    record_table("Measured communication per step", measure_traffic())
    record_table("Projected communication per step", project_traffic())


if __name__ == "__main__":
    main()
