"""Running each implementation of a case in a subprocess, and checking that their results agree."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerage.bench.case import Case, ImplementationName
from peerage.bench.results import Row

# Bounds on the relative error of a token; unrelated results have an error of 1.4. In fp32 the bound applies
# to the 90th percentile of the tokens. In 16-bit dtypes it applies to the median, because the baselines round
# their scores, which changes the lowest-scoring selected experts of most tokens.
_TOLERANCES = {"float32": 1e-4, "float16": 0.25, "bfloat16": 0.5}


def run_case(case: Case, names: Sequence[ImplementationName], device: str, seconds: float) -> Iterator[Row]:
    """Yield peerage's row, then one for each of `names`, or for the default implementations if empty."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        peerage_row = _run_worker("peerage", case, device, seconds, root / "peerage")
        if "step_ms" not in peerage_row:
            raise ValueError(peerage_row["note"])
        labels = {
            "machine": peerage_row["machine"],
            "command": case.format_command(),
            "case": case.format_title(),
        }
        yield peerage_row | labels
        for name in dict.fromkeys(names or _get_default_implementations(case, peerage_row["device"])):
            if name == "peerage":
                continue
            row = _run_worker(name, case, device, seconds, root / name)
            if not name.startswith("dense"):
                for path in (root / name).glob("*.npy"):
                    expected = np.load(root / "peerage" / path.name)
                    check_agreement(f"{name}'s {path.stem}", np.load(path), expected, case.dtype)
            yield row | labels


def _get_default_implementations(case: Case, device: str) -> list[ImplementationName]:
    names: list[ImplementationName] = ["peer-pytorch"]
    if device != "cpu" or case == Case():
        names.append("peer-pytorch-compiled")
    if case.layer == "peer":
        names += ["pytorch", "dense", "dense-tuned"] if device == "cpu" else ["pytorch", "dense"]
    return [*names, "roofline"]


def _run_worker(
    name: ImplementationName, case: Case, device: str, seconds: float, job_directory: Path
) -> Row:
    job_directory.mkdir()
    job = {"implementation": name, "case": dataclasses.asdict(case), "device": device, "seconds": seconds}
    (job_directory / "job.json").write_text(json.dumps(job), encoding="utf-8")
    result_path = job_directory / "result.json"
    result_path.write_text("{}", encoding="utf-8")
    command = [sys.executable, "-m", "peerage.bench.worker", str(job_directory)]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    row = {"implementation": name, **json.loads(result_path.read_text(encoding="utf-8"))}
    if process.returncode:
        errors = [line for line in process.stderr.splitlines() if "Error" in line]
        row["note"] = f"failed: {errors[-1][:200]}" if errors else f"exited with status {process.returncode}"
    return row


def check_agreement(description: str, actual: NDArray[Any], expected: NDArray[Any], dtype: str) -> None:
    """Raise unless `actual` matches `expected` within the tolerance of `dtype`. Both are `[tokens, dim]`."""
    error_norms, expected_norms = np.linalg.norm(actual - expected, axis=1), np.linalg.norm(expected, axis=1)
    relative_errors = error_norms / np.maximum(expected_norms, np.finfo(np.float32).tiny)
    error = np.quantile(relative_errors, 0.9 if dtype == "float32" else 0.5)
    if not error <= _TOLERANCES[dtype]:
        raise ValueError(
            f"{description} differs from peerage's: the relative error {error:.2g} exceeds the {dtype} "
            f"tolerance {_TOLERANCES[dtype]:g}"
        )
