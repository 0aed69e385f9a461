"""Count the Triton backend's work without a GPU: top-k instructions, and the launches of a training step.

    python benchmarks/gpu_counts.py

The kernels are compiled for sm_90 but never run, so the counts do not depend on the machine or its load.
"""

import itertools
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from harness import Table, record_table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import peerage
from peerage.ops import FactoredGrad
from peerage.ops import triton as backend

TOKEN_COUNT, HEAD_COUNT = 16_384, 8
# The dtype, the sub-key count of each factor, and k. The sub-keys have width 128.
TOPK_CASES = [
    (torch.bfloat16, [1024, 1024], 16),
    (torch.bfloat16, [1000, 1000], 16),
    (torch.bfloat16, [1000, 1001], 12),
    (torch.bfloat16, [100, 100, 100], 16),
    (torch.bfloat16, [1024, 1024], 32),
    (torch.bfloat16, [1024, 1024], 8),
    (torch.float16, [1024, 1024], 16),
]
NO_LAUNCH_PATTERN = "empty|view|scalar_dense|promote_types"
DIM = 64
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "PEER": lambda: peerage.PEER(DIM, num_experts=4096),
    "PEERLora": lambda: peerage.PEERLora(DIM, num_experts=4096),
    "PKM": lambda: peerage.PKM(DIM, num_values=4096),
    "NgramExperts": lambda: peerage.NgramExperts(DIM, num_experts=4096),
}


@contextmanager
def replace_launches(launch_kernel: Callable[..., None]) -> Iterator[None]:
    """Call `launch_kernel` instead of launching a kernel, with an H100 as Triton's target."""
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )
    with ExitStack() as patches:
        for module in vars(backend).values():
            if hasattr(module, "launch_kernel"):
                patches.enter_context(patch.object(module, "launch_kernel", launch_kernel))
        yield


def count_instructions(compiled: Any, trip_count: int) -> int:
    """Return the instructions of one warp: each loop `trip_count` times, and both sides of each branch."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    labels: dict[str, int] = {}
    loops, count = [], 0
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/(.*);", sass, re.MULTILINE):
        if label:
            labels[label] = count
            continue
        # The branch to itself that ends each kernel is not a loop.
        if (branch := re.search(r"BRA.*(\.L_x_\d+)", instruction)) and labels.get(branch[1], count) < count:
            loops.append(range(labels[branch[1]], count + 1))
        count += 1
    if any(first.stop > second.start for first, second in itertools.pairwise(loops)):
        raise RuntimeError(f"{compiled.name} has nested loops, whose trip counts are unknown")
    return count + (trip_count - 1) * sum(map(len, loops))


def count_topk_instructions(dtype: torch.dtype, sizes: list[int], k: int) -> list[float]:
    """Return the warp instructions per query of each of the two kernels."""
    counts: list[float] = []

    def count_kernel(kernel: Any, program_count: int, *args: Any, **constants: Any) -> None:
        # The first kernel loops over all tiles of sub-keys but the last, and the second over the ranks.
        trip_count = k if counts else (max(sizes) - 1) // (4 << constants["LOG_RUN_LENGTH"])
        warp_instructions = count_instructions(kernel.warmup(*args, grid=(1,), **constants), trip_count)
        counts.append(warp_instructions * program_count * constants["num_warps"] / (TOKEN_COUNT * HEAD_COUNT))

    scores = torch.empty(TOKEN_COUNT, HEAD_COUNT, k)
    queries = torch.empty(TOKEN_COUNT, HEAD_COUNT, len(sizes), 128, dtype=dtype)
    with replace_launches(count_kernel):
        backend.product_topk(
            scores, scores.long(), queries, queries.new_empty(1, sum(sizes), 128), sizes, k, k
        )
    return counts


class LaunchCounter(TorchDispatchMode):
    """Counts the ATen ops that write a tensor, including those inside peerage's ops."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if FactoredGrad in types:  # It first converts the op to ops on its factors.
            return NotImplemented
        if op.namespace == "peerage":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args)
        name = op.overloadpacket.__name__
        # The optimizer keeps a table's step count in host memory.
        is_step_count = name == "add_" and args[0].dim() == 0 and args[0].dtype == torch.int64
        if op.namespace == "aten" and not (op.is_view or is_step_count or re.search(NO_LAUNCH_PATTERN, name)):
            self.counts[name] += 1
        return op(*args, **(kwargs or {}))


def count_step_launches(layer: nn.Module) -> Counter[str]:
    """Return the launches of each ATen op, and of Triton kernels, in one training step."""
    x = torch.randn(2, 1024, DIM, dtype=torch.bfloat16, requires_grad=True)
    inputs = (x, torch.zeros(2, 1024, dtype=torch.int64)) if layer.token_context else (x,)
    optimizer, output_grad = peerage.RowAdamW(layer.bfloat16().parameters()), torch.ones_like(x)
    counter = LaunchCounter()
    with (
        replace_launches(
            lambda _, program_count, *args, **constants: counter.counts.update(triton=program_count > 0)
        ),
        # The Python code takes its GPU branches, although the tensors are in host memory.
        patch.object(torch.Tensor, "is_cuda", True, create=True),
        patch.object(torch.Tensor, "is_cpu", False, create=True),
        patch.object(torch.cuda, "is_current_stream_capturing", bool),
        patch.object(backend, "supports_device", bool),
        counter,
    ):
        layer(*inputs).backward(output_grad)
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()
    return counter.counts


def main() -> None:
    table: Table = [["", "launches", "Triton kernels", "sorts"]]
    for name, create_layer in LAYERS.items():
        counts = count_step_launches(create_layer())
        table.append([name, *map(str, (counts.total(), counts["triton"], counts["sort"]))])
    record_table("GPU counts: launches in a layer's training step", table)

    table = [["", "ranking sub-keys", "combining factors", "total"]]
    for dtype, sizes, k in TOPK_CASES:
        instructions = count_topk_instructions(dtype, sizes, k)
        label = f"{str(dtype).removeprefix('torch.')}, {' × '.join(map(str, sizes))} sub-keys, k {k}"
        table.append([label, *(f"{count:,.0f}" for count in (*instructions, sum(instructions)))])
    record_table(f"GPU counts: top-k warp instructions per query, sm_90, Triton {triton.__version__}", table)


if __name__ == "__main__":
    main()
