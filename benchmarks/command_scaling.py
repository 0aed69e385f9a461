"""Time `inspect`, and `train` until its first step, at two sizes of their inputs.

python benchmarks/command_scaling.py

The commands run in this process, so the times exclude the startup that benchmarks/commands.py measures.
"""

import contextlib
import functools
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from harness import Table, record_table
from size_scaling import SCALING_HEADER, SIZE_FACTORS, measure_scaling

from peerage import cli
from peerage.cli.progress import TrainingProgress
from peerage.data.corpus import open_dataset
from peerage.data.options import ReaderOptions
from peerage.data.tokenizer import Tokenizer

type Arguments = list[object]

EXPERT_COUNT, PROMPT_TOKEN_COUNT, CHARACTER_COUNT = 100_000, 100, 200_000
FILE_COUNT, SHARD_TOKEN_COUNT = 100, 100_000_000
CACHE_PATH, OUTPUT_PATH, TOKENIZER_PATH = Path("cache"), Path("new"), Path("tokenizer.json")
MODEL_FLAGS: Arguments = ["--num-experts", EXPERT_COUNT, "--tokenizer", TOKENIZER_PATH]


class FirstStepFinished(BaseException):
    """Stops `train`, as `KeyboardInterrupt` would, but without a checkpoint."""


def run_command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        exit_code = cli.main([*map(str, arguments), "--device", "cpu"])
    if exit_code:
        raise RuntimeError(f"{arguments[0]} exited with {exit_code}: {errors.getvalue()}")


def train_first_step(*flags: object) -> None:
    with (
        mock.patch.object(TrainingProgress, "update", side_effect=FirstStepFinished),
        contextlib.suppress(FirstStepFinished),
    ):
        run_command("train", *flags, "--steps", 1000, "--out", OUTPUT_PATH)


def inspect_run(*flags: object) -> None:
    run_command("inspect", *flags)


def remove_outputs() -> tuple[()]:
    for path in CACHE_PATH, OUTPUT_PATH:
        shutil.rmtree(path, ignore_errors=True)
    return ()


def create_run(name: str, *flags: object) -> str:
    data_flags = "--data", "text1.txt", "--validation-fraction", 0.01
    run_command("train", *MODEL_FLAGS, *data_flags, *flags, "--steps", 2, "--out", name)
    return name


def write_config(text: str, file_count: int) -> Path:
    """Write `text` as `file_count` files, and return a config file that lists them."""
    directory, length = Path(f"files{file_count}"), len(text) // file_count
    directory.mkdir()
    paths = [directory.resolve() / f"{index}.txt" for index in range(file_count)]
    for index, path in enumerate(paths):
        path.write_text(text[index * length : (index + 1) * length], encoding="utf-8")
    config_path = directory / "config.toml"
    config_path.write_text(f"data = {json.dumps(list(map(str, paths)))}\n", encoding="utf-8")
    return config_path


def link_shards(source_path: Path, shard_count: int) -> Path:
    """Return a directory with `shard_count` hard links to a shard, which need no further disk space."""
    directory = Path(f"shards{shard_count}")
    directory.mkdir()
    for index in range(shard_count):
        (directory / f"train_{index}.bin").hardlink_to(source_path)
    return directory


def measure_command(
    name: str, command: Callable[..., None], create_flags: Callable[[int], Arguments], round_count: int = 3
) -> list[str]:
    """Return the table row of `command`. `create_flags` prepares its input for a size factor."""
    functions = [functools.partial(command, *create_flags(factor)) for factor in SIZE_FACTORS]
    remove_outputs()
    functions[0]()  # This imports the command's modules and compiles its kernels.
    return measure_scaling(name, functions, remove_outputs, round_count)


def measure_commands(text: str) -> Table:
    texts = {factor: text[: factor * CHARACTER_COUNT] for factor in SIZE_FACTORS}
    for factor in SIZE_FACTORS:
        Path(f"text{factor}.txt").write_text(texts[factor], encoding="utf-8")
    tokenizer = Tokenizer.train([texts[1]], 2048)
    TOKENIZER_PATH.write_text(tokenizer.to_json(), encoding="utf-8")
    ids, shard_path = tokenizer.encode(texts[1]), Path("shard.bin")
    np.resize(np.array(ids, np.uint16), SHARD_TOKEN_COUNT).tofile(shard_path)
    runs = {
        factor: create_run(f"run{factor}", "--num-experts", factor * EXPERT_COUNT) for factor in SIZE_FACTORS
    }
    long_context_run = create_run("long_context", "--context", 1024, "--batch-size", 2)
    return [
        SCALING_HEADER,
        measure_command(
            "`inspect --prompt`, 100 tokens",
            inspect_run,
            lambda factor: [
                long_context_run,
                "--prompt",
                tokenizer.decode(ids[: factor * PROMPT_TOKEN_COUNT]),
            ],
        ),
        measure_command(
            "`inspect --html`, 0.2 MB of text",
            inspect_run,
            lambda factor: [runs[1], "--data", f"text{factor}.txt", "--html", OUTPUT_PATH / "page.html"],
            round_count=1,
        ),
        measure_command(
            "`train --init-from`, 100,000 experts",
            train_first_step,
            lambda factor: ["--init-from", runs[factor]],
        ),
        measure_command(
            "`train --config`, listing 100 files of 2 kB",
            train_first_step,
            lambda factor: [*MODEL_FLAGS, "--config", write_config(texts[factor], factor * FILE_COUNT)],
        ),
        measure_command(
            "`train`, one shard of 100M tokens",
            train_first_step,
            lambda factor: [*MODEL_FLAGS, "--data", link_shards(shard_path, factor)],
        ),
    ]


def main() -> None:
    text = "\n".join(block.text for block in open_dataset([], ReaderOptions()).iterate_blocks())
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["PEERAGE_CACHE"] = str(CACHE_PATH)
        table = measure_commands(text)
    record_table("Data: commands at two sizes", table)


if __name__ == "__main__":
    main()
