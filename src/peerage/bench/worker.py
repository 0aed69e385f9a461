"""The subprocess that measures one implementation: `python -m peerage.bench.worker JOB_DIRECTORY`.

It updates `result.json` after each measurement, so partial results survive an out-of-memory kill.
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerage.bench.baselines import UnsupportedCaseError
from peerage.bench.case import Case, ImplementationName
from peerage.bench.implementations import (
    build_implementation,
    count_table_bytes,
    create_training_step,
    get_output,
    sample_input,
)
from peerage.bench.roofline import estimate_roofline, measure_unit_costs
from peerage.layers import PEER
from peerage.utils.devices import describe_device, get_free_memory, get_peak_memory, select_device
from peerage.utils.timing import measure_median_ms

_CHECKED_TOKEN_COUNT = 64
_GATHERS_PER_TIMING = 8  # Timing consecutive calls overlaps each kernel launch with the previous kernel.


def measure_implementation(
    name: ImplementationName, case: Case, device: torch.device, seconds: float, job_directory: Path
) -> Iterator[dict[str, Any]]:
    """Yield result columns as they are measured. Save the output and input gradient for comparison."""
    if name == "roofline":
        yield estimate_roofline(case, measure_unit_costs(case.dtype, device, seconds))
        return
    implementation = build_implementation(name, case, device)
    module = implementation.module

    def sample_batch() -> Tensor:
        return sample_input(case, case.input_shape, device)

    def sample_token() -> Tensor:
        return sample_input(case, (1, 1, case.dim), device)

    torch.manual_seed(1)
    x = sample_batch()
    with torch.no_grad():
        yield {"forward_ms": _measure_ms(module, lambda: (sample_batch(),), device, seconds)}
        yield {"token_ms": _measure_ms(module, lambda: (sample_token(),), device, seconds / 2)}
        if isinstance(module, PEER):
            yield _measure_gather_bandwidths(module, case, seconds / 4)
        output = get_output(module(x))
    _save_checked_tokens(job_directory / "output.npy", output)

    def sample_output_grad() -> Tensor:
        return torch.randn(output.shape, device=device, dtype=getattr(torch, case.dtype))

    if (implementation.table_copy_count - 1) * count_table_bytes(case) > get_free_memory(device):
        raise UnsupportedCaseError("not enough free memory for a training step")
    torch.manual_seed(2)
    (input_grad,) = torch.autograd.grad(get_output(module(x.requires_grad_())), x, sample_output_grad())
    _save_checked_tokens(job_directory / "input_grad.npy", input_grad)
    run_step = create_training_step(implementation)
    step_ms = _measure_ms(run_step, lambda: (sample_batch(), sample_output_grad()), device, seconds)
    yield {"step_ms": step_ms, "peak_gib": get_peak_memory(device) / 2**30}


def _measure_ms(
    function: Callable[..., Any],
    create_arguments: Callable[[], tuple[Any, ...]],
    device: torch.device,
    seconds: float,
) -> float:
    return measure_median_ms([function], create_arguments, device=device, seconds=seconds)[0]


def _save_checked_tokens(path: Path, tensor: Tensor) -> None:
    np.save(path, tensor.flatten(0, 1)[:_CHECKED_TOKEN_COUNT].flatten(1).float().numpy(force=True))


def _measure_gather_bandwidths(layer: PEER, case: Case, seconds: float) -> dict[str, float]:
    """Return the read bandwidth of gather-dot and gather-sum on uniformly random rows, in GB/s."""
    weight, rows_per_token = layer.down.weight, case.heads * case.k
    gigabytes_per_call = case.tokens * rows_per_token * weight[0].nbytes / 1e9

    def sample_row_batches() -> tuple[Tensor, ...]:
        shape = _GATHERS_PER_TIMING, case.tokens, rows_per_token
        return torch.randint(len(weight), shape, device=weight.device).unbind()

    def measure_bandwidth(gather: Any, operand_width: int) -> float:
        operand = weight.new_ones(case.tokens, operand_width)

        def run_gathers(*row_batches: Tensor) -> None:
            for rows in row_batches:
                gather(rows, operand)

        total_ms = _measure_ms(run_gathers, sample_row_batches, weight.device, seconds)
        return 1e3 * _GATHERS_PER_TIMING * gigabytes_per_call / total_ms

    return {
        "dot_gb_s": measure_bandwidth(layer.down.dot, case.dim),
        "sum_gb_s": measure_bandwidth(layer.down.sum, rows_per_token),
    }


def main(job_directory: Path) -> None:
    job = json.loads((job_directory / "job.json").read_text(encoding="utf-8"))
    result: dict[str, Any] = {}

    def update_result(values: dict[str, Any]) -> None:
        result.update(values)
        (job_directory / "result.json").write_text(json.dumps(result), encoding="utf-8")

    try:
        device = select_device(job["device"])
        update_result({"machine": describe_device(device), "device": device.type})
        name, case = job["implementation"], Case(**job["case"])
        for values in measure_implementation(name, case, device, job["seconds"], job_directory):
            update_result(values)
    except torch.OutOfMemoryError:
        update_result({"note": "ran out of memory"})
    except (UnsupportedCaseError, ValueError, MemoryError) as error:
        update_result({"note": str(error) or "ran out of memory"})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
