"""Measure inference with quantized and memory-mapped tables. It needs Linux and 12 GB of temporary disk.

    python benchmarks/serving.py

One small model is trained, to measure perplexity. The timed models have random weights.
"""

import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import tokenizers
import torch
from harness import Table, record_table
from torch import Tensor, nn

import peerage
from peerage.data.tokenizer import Tokenizer
from peerage.evaluation.loss import evaluate
from peerage.layers.settings import drop_settings
from peerage.models.sampling import Sampler
from peerage.ops.packing import INT8, pack_rows
from peerage.quantization import quantize_directory
from peerage.runs.checkpoint import save_checkpoint
from peerage.runs.config import TrainConfig
from peerage.runs.model import build_seeded_model
from peerage.runs.presets import COMPARISON_DEFAULTS, PRESETS
from peerage.runs.training_run import TrainingRun
from peerage.serialization.tensor_file import StreamedTensor, write_tensors
from peerage.serialization.versions import FORMAT_VERSION
from peerage.tables import get_named_tables
from peerage.training.pretraining import run_pretraining
from peerage.utils.timing import measure_median_ms

GATHER_TABLE_SHAPE = 1_000_000, 512
GATHER_TOKEN_COUNT, GATHER_ROWS_PER_TOKEN, GATHER_SECONDS = 2048, 128, 1.5

DECODED_TOKEN_COUNT, DECODING_ROUND_COUNT = 300, 15
DECODING_CONFIGS = {"dim 128, 4 blocks": TrainConfig(), "dim 384, 6 blocks": PRESETS["small"]}

DISK_EXPERT_COUNTS = 2**20, 2**24
SMALL_EXPERT_COUNT = 4096

TOKENIZER = Tokenizer(
    tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(2047)}, "0"))
)


def measure_quantization(trained_run: TrainingRun) -> Table:
    """Compare fp32, int8 and int4: the perplexity of `trained_run`, and the gather times of a large table."""
    row_count, dim = GATHER_TABLE_SHAPE
    fp32_table = peerage.Table(row_count, dim).requires_grad_(False)
    rows_shape = GATHER_TOKEN_COUNT, GATHER_ROWS_PER_TOKEN
    x, weights = torch.randn(GATHER_TOKEN_COUNT, dim), torch.randn(rows_shape)

    def measure_gather_ms(gather: Callable[[Tensor, Tensor], Tensor], operand: Tensor) -> float:
        return measure_median_ms(
            [gather], lambda: (torch.randint(row_count, rows_shape), operand), seconds=GATHER_SECONDS
        )[0]

    results = {}
    for bits in 32, 8, 4:
        # `quantize` replaces the tables among a module's children, so the table needs a parent.
        model, parent = peerage.load(trained_run.path), nn.ModuleList([fp32_table])
        if bits < 32:
            peerage.quantize(model, bits)
            peerage.quantize(parent, bits)
        dot_ms, sum_ms = measure_gather_ms(parent[0].dot, x), measure_gather_ms(parent[0].sum, weights)
        perplexity = evaluate(model, trained_run.get_validation_tokens(model.tokenizer).ids).perplexity
        results[bits] = perplexity, parent[0].weight.nbytes / 1e6, dot_ms, sum_ms

    table = [["", "perplexity", "table size (MB)", "gather-dot (ms)", "gather-sum (ms)"]]
    fp32_perplexity, *fp32_costs = results[32]
    for bits, (perplexity, *costs) in results.items():
        is_quantized = bits < 32
        cells = [
            f"{cost:,.1f}" + f" ({cost / fp32_cost:.2f}×)" * is_quantized
            for cost, fp32_cost in zip(costs, fp32_costs, strict=True)
        ]
        change = f" ({perplexity / fp32_perplexity - 1:+.3%})" * is_quantized
        table.append([f"int{bits}" if is_quantized else "fp32", f"{perplexity:.3f}{change}", *cells])
    return table


def create_random_run(run_directory: Path, config: TrainConfig) -> TrainingRun:
    run = TrainingRun(run_directory)
    with run.lock():
        run.write_config(config, "", TOKENIZER)
        save_checkpoint(run.checkpoint_path, build_seeded_model(config, TOKENIZER))
    return run


def create_int8_run(run_directory: Path, config: TrainConfig) -> TrainingRun:
    """Write a run whose int8 tables repeat one random chunk, so that they are never held in memory."""
    run = create_random_run(run_directory, config.replace(num_experts=SMALL_EXPERT_COUNT))
    small_state_dict = peerage.load(run_directory).state_dict()
    run.write_config(config, "", TOKENIZER)
    meta_model = run.build_meta_model()
    chunk = pack_rows(torch.randn(SMALL_EXPERT_COUNT, config.model_size) / 16, INT8)
    tensors = {}
    for name, meta_tensor in drop_settings(meta_model.state_dict()).items():
        if name in get_named_tables(meta_model):
            chunks = [chunk] * (len(meta_tensor) // len(chunk))
            tensor = StreamedTensor(chunk.dtype, (len(meta_tensor), chunk.shape[1]), chunks)
        elif small_state_dict[name].shape == meta_tensor.shape:
            tensor = StreamedTensor.from_tensor(small_state_dict[name])
        else:
            tensor = StreamedTensor.from_tensor(torch.randn(meta_tensor.shape))
        tensors[f"model.{name}"] = tensor
    write_tensors(run.checkpoint_path, tensors, {"format_version": str(FORMAT_VERSION)})
    return run


def decode_tokens(model: nn.Module, seed: int) -> None:
    """Sample `DECODED_TOKEN_COUNT` tokens. `seed` is also the prompt's token id."""
    list(itertools.islice(model.stream_tokens(torch.tensor([[seed]]), Sampler(), seed), DECODED_TOKEN_COUNT))


def measure_tokens_per_second(models: list[nn.Module], round_count: int, first_seed: int = 0) -> list[float]:
    """Return each model's median decoding throughput. All models use the same seed in a round."""

    def create_decode_function(model: nn.Module) -> Callable[[], None]:
        seeds = itertools.count(first_seed)
        return lambda: decode_tokens(model, next(seeds))

    functions = [create_decode_function(model) for model in models]
    times_ms = measure_median_ms(functions, round_count=round_count, warmup_count=0)
    return [1e3 * DECODED_TOKEN_COUNT / time_ms for time_ms in times_ms]


def measure_decoding(directory: Path) -> Table:
    table = [["", "dense", "1M experts, fp32", "1M experts, int8"]]
    for name, config in DECODING_CONFIGS.items():
        dense_run, peer_run = (
            create_random_run(directory / f"{name} {ffn}", config.replace(ffn=ffn))
            for ffn in ("dense", "peer")
        )
        int8_run = TrainingRun(directory / f"{name} int8")
        quantize_directory(peer_run.path, int8_run, 8)
        runs = dense_run, peer_run, int8_run
        models = [peerage.load(run.path) for run in runs]
        dense_throughput, *peer_throughputs = measure_tokens_per_second(models, DECODING_ROUND_COUNT)
        cells = (
            f"{throughput:,.0f} ({throughput / dense_throughput:.0%})" for throughput in peer_throughputs
        )
        table.append([name, f"{dense_throughput:,.0f}", *cells])
        for run in runs:
            run.checkpoint_path.unlink()
    return table


def measure_cold_start(warmup_directory: Path, run_directory: Path) -> list[str]:
    """Load a run that is not in the page cache, and decode from it. Call this in a new process."""
    decode_tokens(peerage.load(warmup_directory), 0)  # This excludes loading the kernels from the times.
    with TrainingRun(run_directory).checkpoint_path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file_bytes = os.fstat(file.fileno()).st_size
    process = psutil.Process()
    initial_read_bytes, start_time = process.io_counters().read_bytes, time.perf_counter()
    model = peerage.load(run_directory)
    model.generate(torch.tensor([[1]]), 1)
    first_token_ms = 1e3 * (time.perf_counter() - start_time)
    # The second pass uses the same seed, so its rows are in the page cache.
    cold, warm = measure_tokens_per_second([model, model], round_count=1, first_seed=1)
    read_bytes, memory = process.io_counters().read_bytes - initial_read_bytes, process.memory_info()
    private_bytes = memory.rss - memory.shared
    values = file_bytes / 1e6, first_token_ms, cold, warm, read_bytes / 1e6, private_bytes / 1e6
    return [f"{value:,.0f}" for value in values]


def measure_serving_from_disk(directory: Path) -> Table:
    table = [
        [
            "",
            "file size (MB)",
            "first token (ms)",
            "cold (tokens/s)",
            "warm (tokens/s)",
            "disk reads (MB)",
            "private memory (MB)",
        ]
    ]
    warmup_run, *runs = (
        create_int8_run(directory / str(count), TrainConfig(ffn="peer", model_size=256, num_experts=count))
        for count in (SMALL_EXPERT_COUNT, *DISK_EXPERT_COUNTS)
    )
    for expert_count, run in zip(DISK_EXPERT_COUNTS, runs, strict=True):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cells = pool.apply(measure_cold_start, (warmup_run.path, run.path))
        table.append([f"{expert_count:,} experts", *cells])
    return table


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        trained_run = TrainingRun(directory / "trained")
        run_pretraining(COMPARISON_DEFAULTS.replace(ffn="peer", steps=2400, device="cpu"), trained_run)
        record_table("Quantized tables", measure_quantization(trained_run))
        record_table("Decoding throughput (tokens/s)", measure_decoding(directory))
        record_table("Serving from disk", measure_serving_from_disk(directory))


if __name__ == "__main__":
    main()
