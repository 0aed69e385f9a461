"""Benchmark a layer against peer-pytorch, built-in PyTorch ops, a dense FFN and the hardware roofline."""

import argparse
import sys
from pathlib import Path
from typing import Any, get_args

from peerage.bench.case import SUITES, Case, ImplementationName
from peerage.bench.results import format_results, read_results, save_results
from peerage.cli.parsing import add_device_argument, add_options
from peerage.cli.printing import print_text
from peerage.utils.options import format_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, Case())
    parser.add_argument("--suite", choices=SUITES, help="run predefined cases instead of the flags above")
    parser.add_argument(
        "--implementations",
        nargs="+",
        choices=get_args(ImplementationName),
        default=[],
        help="implementations to compare with peerage (default: depends on the case and the device)",
    )
    add_device_argument(parser)
    parser.add_argument(
        "--seconds", type=float, default=3.0, metavar="X", help="duration of each measurement (default: 3)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="also save the results to this CSV file")
    parser.add_argument(
        "--show", type=Path, metavar="FILE", help="print a saved results file instead of running a benchmark"
    )


def run_command(
    suite: str | None,
    implementations: list[ImplementationName],
    device: str,
    seconds: float,
    out: Path | None,
    show: Path | None,
    **case_options: Any,
) -> None:
    from peerage.bench.runner import run_case

    if show is not None:
        print_text(format_results(read_results(show)))
        return
    if suite and case_options:
        flags = ", ".join(map(format_flag, case_options))
        raise ValueError(f"--suite {suite} defines its own cases, so it cannot be combined with {flags}")
    if out is not None:  # Reject an invalid results file before the measurements instead of after them.
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.exists():
            read_results(out)
    for case in SUITES[suite] if suite else [Case(**case_options)]:
        _check_host_memory(case, device)
        print("Timing each implementation in a separate process...", file=sys.stderr)
        rows = []
        for row in run_case(case, implementations, device, seconds):
            rows.append(row)
            if out is not None:
                save_results(out, rows)
        print_text(format_results(rows), end="\n\n")


def _check_host_memory(case: Case, device_name: str) -> None:
    """Raise if `case` exceeds free host memory. The host may swap or kill the worker, whereas CUDA raises."""
    from peerage.training.budget import check_free_memory
    from peerage.utils.devices import select_device

    # `select_device("cuda")` would create a CUDA context, which takes GPU memory from the workers.
    if device_name in ("auto", "cpu") and (device := select_device(device_name)).type == "cpu":
        check_free_memory(
            case.minimum_bytes, device, "lower --tokens, --num-experts, --dim, --heads, --dim-key or --k"
        )
