"""The tokens per second and MFU of `peerage train --preset gpt2`, without validation and checkpoints."""

import argparse
import itertools
import os
import statistics
from unittest import mock

import torch

from peerage.data.corpus import TrainingData
from peerage.data.token_cache import Corpus
from peerage.runs.config import TrainConfig
from peerage.runs.presets import PRESETS
from peerage.training.pretraining import PretrainingJob
from peerage.utils.cuda_graphs import EAGER_CALL_COUNT
from peerage.utils.devices import describe_device, get_peak_memory
from peerage.utils.timing import measure_times_ms

_TIMED_STEPS = 4


def report_throughput(config: TrainConfig, corpus: Corpus) -> None:
    device, steps, results = torch.device(config.device), itertools.count(1), []
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    job = PretrainingJob(config, corpus)
    print(f"--ffn {config.ffn}{' --compile' * config.compile}: {job.describe()}")
    (times_ms,) = measure_times_ms(
        [lambda: results.append(job.run_step(next(steps)))],
        round_count=_TIMED_STEPS,
        warmup_count=EAGER_CALL_COUNT + 1,
        device=device,
    )
    seconds = statistics.median(times_ms) / 1000
    mfu = "unknown" if job.ideal_step_seconds is None else f"{job.ideal_step_seconds / seconds:.1%}"
    print(
        f"  {job.step_tokens / seconds:,.0f} tokens/s, MFU {mfu}, "
        f"steps of {min(times_ms):,.1f} to {max(times_ms):,.1f} ms, "
        f"peak memory {get_peak_memory(device) / 2**30:.1f} GiB\n"
        f"  losses: {' '.join(f'{loss:.4f}' for loss, _ in torch.stack(results).tolist())}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ffn", nargs="+", default=["ngram", "dense"], help="the layer types to train")
    parser.add_argument("--compile", action="store_true", help="compile the model, and skip the eager run")
    parser.add_argument("--tiny", action="store_true", help="train the tiny preset on the CPU, uncompiled")
    arguments = parser.parse_args()
    config = PRESETS["gpt2"].replace(device="cuda", compile=arguments.compile)
    if arguments.tiny:
        config = PRESETS["tiny"].replace(device="cpu", data=(argparse.__file__,))
    corpus = TrainingData(config).prepare_corpus(config.context)
    print(f"{describe_device(torch.device(config.device))}; vocabulary of {corpus.tokenizer.vocab_size:,}")
    # The eager run is first, so that its result survives a failed capture.
    for ffn, use_graphs in itertools.product(arguments.ffn, ["1"] if arguments.compile else ["0", "1"]):
        with mock.patch.dict(os.environ, PEERAGE_CUDA_GRAPHS=use_graphs):
            report_throughput(config.replace(ffn=ffn), corpus)


if __name__ == "__main__":
    main()
