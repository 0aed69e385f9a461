"""Time a graft of 262,144 experts: decoding against the base model, and a training step against LoRA.

python benchmarks/graft.py
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from facts import create_baseline_step
from harness import CPU, record_table

from peerage.hf.text_model import PretrainedTextModel
from peerage.runs.config import FinetuneConfig
from peerage.training.finetuning import FinetuningJob
from peerage.training.graft_target import GraftTarget
from peerage.utils.devices import retain_freed_memory
from peerage.utils.timing import measure_median_ms

MODEL_NAMES = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKEN_COUNT = 16
MIN_TOKEN_ID, MAX_TOKEN_ID = 1000, 20_000
# The difference is a few percent, so the two models alternate after every generated sequence.
DECODING_ROUNDS, TRAINING_SECONDS = 30, 1


def create_generate_function(model: PretrainedTextModel) -> Callable[[int], Any]:
    """Return a function that decodes `NEW_TOKEN_COUNT` tokens from a prompt that depends on its argument."""
    options = {"min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT, "pad_token_id": 0}
    return lambda step: model.model.generate(
        torch.tensor([[MIN_TOKEN_ID + step]]), do_sample=False, **options
    )


def measure_model(model_name: str) -> list[str]:
    config = FinetuneConfig(model_name)
    ids = np.random.default_rng(0).integers(MIN_TOKEN_ID, MAX_TOKEN_ID, 2049)
    job = FinetuningJob(config, GraftTarget(config, CPU), ids, ids)
    base_model, counter = PretrainedTextModel(model_name, config, CPU), itertools.count(1)

    def get_next_step() -> tuple[int]:
        return (next(counter) % config.steps + 1,)

    generate_functions = [create_generate_function(model) for model in (base_model, job.model)]
    base_token_ms, graft_token_ms = (
        total_ms / NEW_TOKEN_COUNT
        for total_ms in measure_median_ms(generate_functions, get_next_step, round_count=DECODING_ROUNDS)
    )
    step_functions = [create_baseline_step("LoRA", base_model, ids), job.run_step]
    lora_step_ms, graft_step_ms = measure_median_ms(step_functions, get_next_step, seconds=TRAINING_SECONDS)
    return [
        model_name.rpartition("/")[2],
        f"{base_token_ms:.1f}",
        f"{graft_token_ms:.1f} ({graft_token_ms / base_token_ms - 1:+.1%})",
        f"{lora_step_ms:,.0f}",
        f"{graft_step_ms:,.0f} ({graft_step_ms / lora_step_ms:.2f}×)",
    ]


def main() -> None:
    retain_freed_memory()
    headings = ["", "base (ms/token)", "grafted (ms/token)", "LoRA step (ms)", "graft step (ms)"]
    record_table("Graft decoding and training time", [headings, *map(measure_model, MODEL_NAMES)])


if __name__ == "__main__":
    main()
