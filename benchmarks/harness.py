"""Saving the tables of the benchmark scripts to the shared results file."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from peerage.bench.results import format_results, save_results
from peerage.utils.devices import describe_device

type Table = list[list[str]]

RESULTS_PATH = Path(__file__).with_name("results.csv")
CPU = torch.device("cpu")


def record_table(title: str, table: Sequence[Sequence[str]], command: str | None = None) -> None:
    """Save and print `table`, replacing any table with the same `title` and machine.

    The first row holds the column headings, and the first column the row labels. `command` defaults to the
    command line of the running script.
    """
    script_path = f"benchmarks/{Path(sys.argv[0]).name}"
    labels = {
        "machine": describe_device(CPU),
        "command": command or shlex.join(["python", script_path, *sys.argv[1:]]),
        "case": title,
    }
    (_, *headings), *body = table
    rows = [
        labels | {"implementation": name, "figures": dict(zip(headings, cells, strict=True))}
        for name, *cells in body
    ]
    save_results(RESULTS_PATH, rows)
    print(format_results(rows), end="\n\n", flush=True)
