"""`make gpu`: run the GPU tests and benchmarks within a time limit, and save their output as it is written.

Every stage is a separate process, so a crash or a hang loses only the rest of that stage.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parent.parent
_TERMINATION_SECONDS = 4


class Stage(NamedTuple):
    log_name: str
    seconds: float  # The timeout is this plus the time that the earlier stages did not use.
    arguments: list[str]  # The arguments of `python`.


def create_stages(output_directory: Path, tiny: bool) -> list[Stage]:
    """Return the stages, the most important first. Their `seconds` sum to less than eight minutes."""
    tests = "-n 12 tests/test_gpu.py tests/ops -k 'test_gpu or (triton and not builds)'"
    layer = "--device cuda --suite gpu --seconds 1 --implementations roofline dense pytorch"
    if tiny:
        tests = "tests/test_gpu.py -k 'not cpu_backend'"
        layer = "--device cpu --dim 16 --num-experts 64 --k 2 --tokens 8 --seconds 0 --implementations dense"
    layer += f" --out {shlex.quote(str(output_directory / 'results.csv'))}"
    stages = [
        ("tests", 130, f"-m pytest -v --tb=short -p no:cacheprovider {tests}"),
        ("layer", 75, f"-m peerage bench {layer}"),
        ("profile", 25, "benchmarks/gpu_kernels.py profile"),
        ("trainer", 55, "benchmarks/gpu_trainer.py --ffn ngram"),
        ("trainer", 40, "benchmarks/gpu_trainer.py --ffn dense"),
        ("tiles", 70, "benchmarks/gpu_kernels.py sweep"),
        ("trainer", 70, "benchmarks/gpu_trainer.py --ffn dense ngram --compile"),
    ]
    return [
        Stage(name, seconds, shlex.split(command) + ["--tiny"] * (tiny and command.startswith("benchmarks/")))
        for name, seconds, command in stages
    ]


def run_stage(stage: Stage, output_directory: Path, timeout: float) -> str:
    """Append the output of `stage` to its log, and return its status."""
    with (output_directory / f"{stage.log_name}.log").open("a", encoding="utf-8") as log:
        process = subprocess.Popen(
            [sys.executable, *stage.arguments],
            cwd=_ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": _get_python_path()},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return f"failed with status {process.returncode}" if process.wait(timeout) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # SIGINT makes pytest print its failures. SIGKILL then frees the GPU of any remaining worker.
        for signum in signal.SIGINT, signal.SIGKILL:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signum)
                process.wait(_TERMINATION_SECONDS)


def _get_python_path() -> str:
    return os.pathsep.join(filter(None, [str(_ROOT / "src"), os.environ.get("PYTHONPATH")]))


def run_stages(stages: Sequence[Stage], output_directory: Path) -> bool:
    """Run every stage, and return whether all passed."""
    deadline, statuses = time.monotonic(), []
    for stage in stages:
        start, deadline = time.monotonic(), deadline + stage.seconds
        statuses.append(run_stage(stage, output_directory, deadline - start))
        line = f"{stage.log_name}.log: {statuses[-1]} after {time.monotonic() - start:.0f} s: "
        line += shlex.join(["python", *stage.arguments])
        print(line, flush=True)
        with (output_directory / "summary.log").open("a", encoding="utf-8") as summary:
            print(line, file=summary)
    return all(status == "passed" for status in statuses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_directory = time.strftime("runs/gpu-%Y%m%d-%H%M%S")
    parser.add_argument("--out", type=Path, default=default_directory, help="output directory")
    parser.add_argument("--tiny", action="store_true", help="check the stages on the CPU, with tiny sizes")
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve()
    if (output_directory / "summary.log").exists():
        sys.exit(f"{output_directory} already has results: pass another --out")
    # In this process, the check would leave a CUDA context on the GPU.
    check = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    start = time.monotonic()
    if not arguments.tiny and subprocess.run(check, check=False).returncode:
        sys.exit(f"{sys.executable} has no PyTorch with a CUDA GPU; --tiny checks the stages on the CPU")
    if arguments.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    first, *others = create_stages(output_directory, arguments.tiny)
    stages = [first._replace(seconds=first.seconds - (time.monotonic() - start)), *others]
    output_directory.mkdir(parents=True, exist_ok=True)
    print(f"Saving the results to {output_directory}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A stage must not outlive this process.
    sys.exit(0 if run_stages(stages, output_directory) else 1)


if __name__ == "__main__":
    main()
