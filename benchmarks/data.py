"""Time each data reader at two sizes, and compare tokenizing with the `tokenizers` library.

python benchmarks/data.py
"""

import bz2
import contextlib
import csv
import functools
import gzip
import io
import json
import lzma
import os
import random
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
from harness import Table, record_table
from size_scaling import SCALING_HEADER, SIZE_FACTORS, measure_scaling

from peerage.bench.results import format_number
from peerage.data.batches import get_training_batch
from peerage.data.corpus import TrainingData, get_tokens, open_dataset
from peerage.data.options import CorpusOptions, ReaderOptions
from peerage.data.tokenizer import Tokenizer
from peerage.utils.timing import measure_median_ms

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHARACTER_COUNT, DOCUMENT_LENGTH = 4_000_000, 2000
DNA_LENGTH, SHARD_TOKEN_COUNT, VOCAB_SIZE = 400_000, 10_000_000, 2048
CACHE_PATH = Path("cache")
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gz": functools.partial(gzip.compress, compresslevel=1),
    "zst": zstd.compress,
    "xz": functools.partial(lzma.compress, preset=0),
    "bz2": bz2.compress,
}


def split_text(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(0, len(text), length)]


def format_json_lines(documents: list[str]) -> bytes:
    return "".join(
        json.dumps({"id": index, "text": text}) + "\n" for index, text in enumerate(documents)
    ).encode()


def write_inputs(documents: list[str], factor: int) -> dict[str, str]:
    """Write `factor` copies of `documents` in each format, and return the `--data` pattern of each."""
    directory, json_lines = Path(f"size{factor}"), format_json_lines(documents)
    records = [{"id": index, "text": text} for index, text in enumerate(documents * factor)]
    csv_buffer = io.StringIO()
    csv.writer(csv_buffer).writerows([("id", "text"), *map(dict.values, records)])
    contents = {
        "a.txt": "".join(documents).encode() * factor,
        "a.jsonl": json_lines * factor,
        "a.json": json.dumps(records).encode(),
        "a.csv": csv_buffer.getvalue().encode(),
    }
    # Each of these formats allows concatenated streams.
    contents |= {
        f"a.jsonl.{suffix}": compress(json_lines) * factor for suffix, compress in COMPRESSORS.items()
    }
    (directory / "hf").mkdir(parents=True)
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    with zipfile.ZipFile(directory / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(directory / "a.jsonl", "a.jsonl")
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, directory / "hf" / "a.parquet")
    datasets.Dataset(table).save_to_disk(directory / "saved")
    return {f"`{name.removeprefix('a')}`": str(directory / name) for name in [*contents, "a.zip"]} | {
        "`.parquet`": str(directory / "hf" / "a.parquet"),
        "Arrow, from `save_to_disk`": str(directory / "saved"),
        "`hf:NAME`, cached": f"hf:{directory / 'hf'}",
    }


def clear_cache() -> tuple[()]:
    shutil.rmtree(CACHE_PATH, ignore_errors=True)
    return ()


def prepare_first_batch(path: Path, tokenizer: Tokenizer | None = None) -> None:
    corpus = TrainingData(CorpusOptions(data=(str(path),), validation_tokens=32_768)).prepare_corpus(
        128, tokenizer
    )
    get_training_batch(corpus.train.ids, 1, batch_size=16, context=128, seed=random.getrandbits(32))


def measure_readers(text: str, tokenizer: Tokenizer) -> Table:
    table = [SCALING_HEADER]
    patterns = [write_inputs(split_text(text, DOCUMENT_LENGTH), factor) for factor in SIZE_FACTORS]
    for name in patterns[0]:
        functions = [functools.partial(open_dataset, [size[name]], ReaderOptions()) for size in patterns]
        table.append(measure_scaling(f"reading 4 MB: {name}", functions, clear_cache))

    rng = np.random.default_rng(0)
    for factor in SIZE_FACTORS:
        rng.choice(np.frombuffer(b"ACGT", np.uint8), factor * DNA_LENGTH).tofile(f"dna{factor}.txt")
        rng.integers(VOCAB_SIZE, size=factor * SHARD_TOKEN_COUNT, dtype=np.uint16).tofile(
            f"tokens{factor}.bin"
        )
    functions = [
        functools.partial(prepare_first_batch, Path(f"tokens{factor}.bin"), tokenizer)
        for factor in SIZE_FACTORS
    ]
    table.append(measure_scaling("first batch of 10M tokens: `.bin`", functions, clear_cache))
    functions = [functools.partial(prepare_first_batch, Path(f"dna{factor}.txt")) for factor in SIZE_FACTORS]
    table.append(
        measure_scaling(
            "first batch of 0.4 MB of DNA, with BPE training", functions, clear_cache, round_count=1
        )
    )
    return table


def measure_tokenizing(name: str, path: Path, tokenizer: Tokenizer) -> list[str]:
    """peerage reads `path` and writes the token cache. The library encodes texts that are in memory."""
    dataset = open_dataset([str(path)], ReaderOptions())
    texts = [block.text for block in dataset.iterate_blocks()]
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    functions = [
        lambda: get_tokens(dataset, tokenizer),
        lambda: backend.encode_batch_fast(texts, add_special_tokens=False),
    ]
    peerage_ms, library_ms = measure_median_ms(functions, clear_cache, round_count=2, warmup_count=0)
    speeds = (format_number(sum(map(len, texts)) / 1e3 / ms) for ms in (peerage_ms, library_ms))
    return [name, *speeds, f"{library_ms / peerage_ms:.0%}"]


def measure_tokenizer(text: str, tokenizer: Tokenizer) -> Table:
    Path("plain.txt").write_text(text, encoding="utf-8")
    paths = {"one text file": Path("plain.txt")}
    for length in DOCUMENT_LENGTH, 100:
        path = paths[f"JSON Lines, {length:,} characters each"] = Path(f"{length}.jsonl")
        path.write_bytes(format_json_lines(split_text(text, length)))
    header = ["", "peerage (MB/s)", "`encode_batch_fast` (MB/s)", "ratio"]
    return [header, *(measure_tokenizing(name, path, tokenizer) for name, path in paths.items())]


def main() -> None:
    datasets.disable_progress_bars()
    text = "\n".join(block.text for block in open_dataset([], ReaderOptions()).iterate_blocks())
    tokenizer = Tokenizer.train(split_text(text[:CHARACTER_COUNT], DOCUMENT_LENGTH), VOCAB_SIZE)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["PEERAGE_CACHE"] = str(CACHE_PATH)
        datasets.config.HF_DATASETS_CACHE = Path(directory, "datasets")
        readers = measure_readers(text[:CHARACTER_COUNT], tokenizer)
        tokenizing = measure_tokenizer(text[: 2 * CHARACTER_COUNT], tokenizer)
    record_table("Data: reading at two sizes", readers)
    record_table("Data: tokenizing 8 MB of source code", tokenizing)


if __name__ == "__main__":
    main()
