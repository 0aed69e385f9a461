"""Time PEER with one setting changed, relative to the same layer without the change.

    python benchmarks/variations.py [NAME...]

Each NAME is a key of `VARIATIONS`. The default is all of them.
"""

import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch
import torch._inductor.config
from harness import CPU, record_table

import peerage
from peerage.bench.case import Case, ImplementationName
from peerage.bench.implementations import build_implementation_from_layer, create_training_step, sample_input
from peerage.bench.results import TIME_HEADINGS, format_number
from peerage.utils.devices import get_peak_memory
from peerage.utils.timing import measure_median_ms

SECONDS_PER_MEASUREMENT = 2

DIM_512_SETTINGS: dict[str, Any] = {"dim": 512, "num_experts": 1_000_000, "tokens": 2048}
DIM_128_SETTINGS: dict[str, Any] = {"dim": 128, "num_experts": 640**2, "tokens": 6144}
# The baseline settings and the overrides of each variation, as arguments of `Workload`.
VARIATIONS = {
    "unnormalized keys": (DIM_512_SETTINGS, {"normalize_keys": False}),
    "bf16 tables": (DIM_512_SETTINGS, {"table_dtype": torch.bfloat16}),
    "skewed tokens": (DIM_512_SETTINGS, {"skewed": True}),
    "one thread": (DIM_512_SETTINGS, {"thread_count": 1}),
    "torch.compile": (DIM_512_SETTINGS, {"implementation": "compiled"}),
    "dim 128: 61,440 tokens instead of 6,144": (DIM_128_SETTINGS, {"tokens": 61_440}),
    "dim 128: 2,024² experts instead of 640²": (DIM_128_SETTINGS, {"num_experts": 2024**2}),
}


class Workload:
    """`PEER(**layer_options)` with its inputs. Each `run_*` method is one timed call."""

    def __init__(
        self,
        tokens: int,
        skewed: bool = False,
        thread_count: int | None = None,
        implementation: ImplementationName = "peerage",
        **layer_options: Any,
    ) -> None:
        case = Case(dim=layer_options["dim"], tokens=tokens, skewed=skewed)
        self._thread_count = thread_count or torch.get_num_threads()
        layer = peerage.PEER(**layer_options)
        self._implementation = build_implementation_from_layer(implementation, case, layer)
        self._training_step = create_training_step(self._implementation)
        # There are enough inputs that an input's rows are evicted from the CPU cache before it is reused.
        self._batches = [sample_input(case, case.input_shape, CPU) for _ in range(2)]
        self._tokens = list(sample_input(case, (4096, 1, case.dim), CPU))

    @torch.no_grad()
    def run_forward(self) -> None:
        self._implementation.module(self._prepare_call(self._batches))

    @torch.no_grad()
    def run_single_token(self) -> None:
        self._implementation.module(self._prepare_call(self._tokens))

    def run_training_step(self) -> None:
        x = self._prepare_call(self._batches)
        self._training_step(x.detach(), x)

    def _prepare_call(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Set this workload's thread count, rotate `inputs`, and return the next input."""
        if torch.get_num_threads() != self._thread_count:
            torch.set_num_threads(self._thread_count)
        inputs.append(inputs.pop(0))
        return inputs[0]


def measure_step_memory(settings: dict[str, Any]) -> float:
    """Return the peak memory in GiB of a layer and one step, above a tiny layer's. Call in a new process."""
    Workload(**settings | {"num_experts": 4096, "tokens": 8}).run_training_step()
    initial_bytes = psutil.Process().memory_info().rss
    Workload(**settings).run_training_step()
    return (get_peak_memory(CPU) - initial_bytes) / 2**30


@functools.cache
def measure_step_memory_in_subprocess(**settings: Any) -> float:
    # With the "spawn" start method, the subprocess would inherit this process's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(measure_step_memory, settings).result()


def measure_variation(baseline_settings: dict[str, Any], overrides: dict[str, Any]) -> list[str]:
    """Return the three times and the memory of a variation, each with its ratio to the baseline."""
    thread_count, all_settings = torch.get_num_threads(), (baseline_settings, baseline_settings | overrides)
    memory = [measure_step_memory_in_subprocess(**settings) for settings in all_settings]
    workloads = [Workload(**settings) for settings in all_settings]
    times = [
        measure_median_ms(
            [getattr(workload, method) for workload in workloads], seconds=SECONDS_PER_MEASUREMENT
        )
        for method in ("run_forward", "run_single_token", "run_training_step")
    ]
    torch.set_num_threads(thread_count)
    return [f"{format_number(value)} ({value / baseline:.2f}×)" for baseline, value in (*times, memory)]


def main() -> None:
    torch._inductor.config.compile_threads = 1  # Compile workers would keep running during the measurements.
    names = sys.argv[1:]
    rows = [[name, *measure_variation(*VARIATIONS[name])] for name in names or VARIATIONS]
    title = "Effect of single settings" + " (subset)" * bool(names)
    record_table(title, [["", *TIME_HEADINGS.values(), "memory (GiB)"], *rows])


if __name__ == "__main__":
    main()
