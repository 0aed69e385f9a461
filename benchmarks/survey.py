"""Time layers with random shapes against the baselines and the roofline.

    python benchmarks/survey.py [--seed N] [--shapes N]

Sizes are sampled log-uniformly, and resampled if the implementations could not all train in about 16 GiB.
"""

import argparse
import contextlib
import math
import random
from typing import Any

import torch
import torch._inductor.config
from harness import CPU, record_table

from peerage.bench.baselines import UnsupportedCaseError
from peerage.bench.case import Case
from peerage.bench.implementations import (
    build_implementation_from_layer,
    build_layer,
    count_table_bytes,
    create_training_step,
    get_output,
    sample_input,
)
from peerage.bench.results import TIME_HEADINGS, format_number
from peerage.bench.roofline import UnitCosts, estimate_roofline, measure_unit_costs
from peerage.bench.runner import check_agreement
from peerage.utils.timing import measure_median_ms

BASELINE_NAMES = "peer-pytorch", "pytorch"
MAX_TABLE_BYTES = 1 << 31
MAX_ACTIVATION_ELEMENTS = 1 << 27  # This bounds the largest activation of peer-pytorch.
SECONDS_PER_MEASUREMENT = 0.4


def sample_case(rng: random.Random, layer: str) -> Case:
    def sample_size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        is_dim_odd = layer == "peer" and rng.random() < 0.2  # peer-pytorch does not support an odd dim.
        dim = sample_size(64, 2047) // 2 * 2 + is_dim_odd
        num_keys, tokens = sample_size(64, 2048), sample_size(1, 65_536)
        k = sample_size(2 if layer in ("attention", "pkm") else 1, 64)
        if layer == "attention":
            heads, dim_key = 8, dim // 2
        else:
            heads, dim_key = sample_size(1, 8), min(sample_size(16, 256), dim // 2)
        tokens -= tokens % 1024 if tokens > 1024 else 0
        options: dict[str, Any] = {"keys": rng.choice(["plain", "default"]), "skewed": rng.random() < 0.5}
        options["dtype"] = "bfloat16" if rng.random() < 0.2 else "float32"
        case = Case(layer, dim, heads, num_keys**2, k, dim_key, tokens, **options)
        activation_elements = tokens * heads * max(k * dim, 2 * num_keys)
        if count_table_bytes(case) <= MAX_TABLE_BYTES and activation_elements <= MAX_ACTIVATION_ELEMENTS:
            return case


def sample_cases(seed: int, count: int) -> list[Case]:
    """Return `count` cases, of which three quarters are PEER. Those come first, then by token count."""
    rng, other_layers = random.Random(seed), ["lora", "pkm", "pk", "attention"]
    layers = [other_layers[index // 4 % 4] if index % 4 == 3 else "peer" for index in range(count)]
    cases = [sample_case(rng, layer) for layer in layers]
    return sorted(cases, key=lambda case: (case.layer != "peer", case.tokens))


def measure_case(case: Case, unit_costs: UnitCosts) -> dict[str, str]:
    """Return the cells of a table row, keyed by column heading."""
    torch.compiler.reset()
    layer, implementations = build_layer(case, CPU), {}
    for name in "peerage", *BASELINE_NAMES:
        with contextlib.suppress(UnsupportedCaseError):
            implementations[name] = build_implementation_from_layer(name, case, layer)
    modules = [implementation.module for implementation in implementations.values()]
    roofline, seconds = estimate_roofline(case, unit_costs), SECONDS_PER_MEASUREMENT

    def sample_batch() -> torch.Tensor:
        return sample_input(case, case.input_shape, CPU)

    def sample_token() -> torch.Tensor:
        return sample_input(case, (1, 1, case.dim), CPU)

    with torch.no_grad():
        x = sample_batch()
        expected, *baseline_outputs = (get_output(module(x)) for module in modules)
        for actual in baseline_outputs:
            arrays = (output.reshape(case.tokens, -1).float().numpy() for output in (actual, expected))
            check_agreement(f"a baseline's output for {case}", *arrays, case.dtype)
        times = {
            "forward_ms": measure_median_ms(modules, lambda: (sample_batch(),), seconds=seconds),
            "token_ms": measure_median_ms(modules, lambda: (sample_token(),), seconds=seconds / 2),
        }
    step_functions = [create_training_step(implementation) for implementation in implementations.values()]
    times["step_ms"] = measure_median_ms(
        step_functions, lambda: (sample_batch(), torch.randn_like(expected)), seconds=seconds
    )

    cells = {}
    for column, heading in TIME_HEADINGS.items():
        times_ms = dict(zip(implementations, times[column], strict=True)) | {"roofline": roofline[column]}
        names = *BASELINE_NAMES, "roofline"
        cells[heading] = format_number(times_ms["peerage"])
        cells[f"{heading.removesuffix(' (ms)')}: {', '.join(names)}"] = ", ".join(
            format_number(times_ms[name] / times_ms["peerage"], 2) if name in times_ms else "–"
            for name in names
        )
    return cells


def format_label(case: Case) -> str:
    sizes = (
        f"{case.dim}, {math.isqrt(case.num_experts)}², {case.heads}×{case.k}, {case.dim_key}, {case.tokens}"
    )
    tags = {"bf16": case.dtype == "bfloat16", "default keys": case.keys == "default", "skewed": case.skewed}
    return ", ".join([f"{case.layer} {sizes}", *(tag for tag, applies in tags.items() if applies)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed for sampling the shapes")
    parser.add_argument("--shapes", type=int, default=32, help="number of shapes")
    arguments = parser.parse_args()
    torch._inductor.config.compile_threads = 1  # Compile workers would keep running during the measurements.

    cases = sample_cases(arguments.seed, arguments.shapes)
    unit_costs = {dtype: measure_unit_costs(dtype, CPU, 2) for dtype in ("float32", "bfloat16")}
    rows = {format_label(case): measure_case(case, unit_costs[case.dtype]) for case in cases}
    headings = ["", *next(iter(rows.values()))]
    record_table("Random shapes", [headings, *([label, *cells.values()] for label, cells in rows.items())])


if __name__ == "__main__":
    main()
