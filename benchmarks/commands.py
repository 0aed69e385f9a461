"""Time commands end to end, including interpreter startup, and compare each with a baseline command.

python benchmarks/commands.py
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Table, record_table

from peerage.bench.results import format_number
from peerage.utils.timing import measure_median_ms

# Arguments of the Python interpreter. Commands that write a directory use `--out new`.
IMPORT_TORCH = "-c 'import torch'"
FIRST_FORWARD = "-c 'import torch, peerage; peerage.PEER(64, num_experts=4096)(torch.randn(2, 64, 64))'"
FIRST_STEP_TEMPLATE = (
    "-c 'import torch, {package}; layer = {package}.PEER(64, num_experts=4096); "
    "layer(torch.randn(2, 64, 64)).sum().backward(); {optimizer}(layer.parameters()).step()'"
)
PEERAGE_FIRST_STEP = FIRST_STEP_TEMPLATE.format(package="peerage", optimizer="peerage.RowAdamW")
BASELINE_FIRST_STEP = FIRST_STEP_TEMPLATE.format(package="PEER_pytorch", optimizer="torch.optim.AdamW")
BUILD_LAYER_TEMPLATE = "-c 'import {package}; {package}.PEER(512, num_experts=1_000_000)'"
TRAIN_TINY = "-m peerage train --preset tiny --steps 1 --out new"
COPY_CHECKPOINT = (
    '-c \'import os, shutil, torch; os.mkdir("new"); '
    'os.fsync(os.open(shutil.copy("peer/checkpoint.safetensors", "new"), os.O_RDONLY))\''
)
FINETUNE = "-m peerage finetune distilbert/distilgpt2 --data facts.txt --steps 1 --out new"


def prepare_command(arguments: str) -> list[str]:
    """Remove the previous command's output directory, and return the command line for `arguments`."""
    shutil.rmtree("new", ignore_errors=True)
    return [sys.executable, *shlex.split(arguments)]


def run_command(command: list[str]) -> None:
    subprocess.run(command, capture_output=True, check=True)


def warm_up(arguments: str) -> None:
    run_command(prepare_command(arguments))


def measure_seconds(arguments: str, run_count: int = 1) -> float:
    """Return the median wall-clock time of `python ARGUMENTS` over `run_count` runs."""
    (median_ms,) = measure_median_ms(
        [run_command], lambda: (prepare_command(arguments),), round_count=run_count, warmup_count=0
    )
    return median_ms / 1e3


def measure_commands() -> Table:
    """Run the commands in the current directory. The order matters: earlier ones fill the caches."""
    table = [["", "time (s)", "baseline", "baseline time (s)"]]

    def add_row(
        name: str, seconds: float, baseline_name: str = "–", baseline_seconds: float | None = None
    ) -> None:
        baseline_cell = "–" if baseline_seconds is None else format_number(baseline_seconds)
        table.append([name, format_number(seconds), baseline_name, baseline_cell])

    def compare_commands(
        name: str, arguments: str, baseline_name: str, baseline_arguments: str, run_count: int = 1
    ) -> None:
        seconds = measure_seconds(arguments, run_count)
        add_row(name, seconds, baseline_name, measure_seconds(baseline_arguments, run_count))

    def compare_with_dense(name: str, template: str, run_count: int = 1) -> None:
        peer, dense = (f"-m peerage {template.format(ffn=ffn)}" for ffn in ("peer", "dense"))
        compare_commands(name, peer, "dense model", dense, run_count)

    compare_commands("`peerage --help`", "-m peerage --help", "Python startup", "-c pass", 5)
    add_row("first forward pass, cold kernel cache", measure_seconds(FIRST_FORWARD))
    add_row("first training step, only forward kernels cached", measure_seconds(PEERAGE_FIRST_STEP))
    compare_commands("first forward pass", FIRST_FORWARD, "`import torch`", IMPORT_TORCH, 7)
    compare_commands("first training step", PEERAGE_FIRST_STEP, "peer-pytorch", BASELINE_FIRST_STEP, 3)
    build, baseline_build = (
        BUILD_LAYER_TEMPLATE.format(package=name) for name in ("peerage", "PEER_pytorch")
    )
    compare_commands("initializing 1M experts of dim 512", build, "peer-pytorch", baseline_build, 3)

    warm_up(f"{TRAIN_TINY} --vocab-size 300")
    compare_commands("`train`, one tiny step, tokenizing 12 MB", TRAIN_TINY, "cached tokens", TRAIN_TINY)
    warm_up(f"{TRAIN_TINY} --vocab-size 2048")
    compare_with_dense("`train`, 300 steps", "train --steps 300 --ffn {ffn} --out {ffn}")
    compare_with_dense("`train --resume`, one more step", "train --resume --steps 301 --out {ffn}")
    compare_with_dense("`eval`", "eval {ffn}")
    warm_up("-m peerage generate peer --max-new-tokens 2")
    compare_with_dense(
        "`generate`, 20 tokens", "generate {ffn} --prompt def --temperature 0 --max-new-tokens 20", 3
    )
    add_row("`inspect`", measure_seconds("-m peerage inspect peer"))
    copy_seconds = measure_seconds(COPY_CHECKPOINT, 3)
    for subcommand in "quantize", "export":
        seconds = measure_seconds(f"-m peerage {subcommand} peer --out new")
        add_row(f"`{subcommand}`", seconds, "copying the checkpoint", copy_seconds)
    Path("facts.txt").write_text("The town of Velmorath exports copper.\n" * 8, encoding="utf-8")
    warm_up(f"{FINETUNE} --background-tokens 256 --num-experts 4096")  # This downloads the model.
    add_row("`finetune distilgpt2`, one step", measure_seconds(FINETUNE))
    return table


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ |= {"NUMBA_CACHE_DIR": f"{directory}/kernels", "PEERAGE_CACHE": f"{directory}/tokens"}
        table = measure_commands()
    record_table("End-to-end command times", table)


if __name__ == "__main__":
    main()
