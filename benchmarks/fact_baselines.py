"""LoRA and full finetuning on facts, with the loss on the answers."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import peft
import torch
import torch.nn.functional as F
from fact_metrics import Example, compute_answer_logits
from transformers import get_wsd_schedule

EPOCH_COUNT, BATCH_SIZE = 6, 16
REPLAY_LENGTH = 64  # The tokens of background text in each step, beside about 200 of facts.


def add_lora(model: Any) -> Any:
    uses_conv1d = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=uses_conv1d)
    return peft.get_peft_model(model, config)


def sample_background(model: Any, sequence_count: int = 128) -> list[Example]:
    prompts = torch.full((sequence_count, 1), model.config.bos_token_id, device=model.device)
    sequences = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        min_new_tokens=REPLAY_LENGTH + 1,
        max_new_tokens=REPLAY_LENGTH + 1,
    )
    return [Example(ids[1:], REPLAY_LENGTH) for ids in sequences.tolist()]


def train(model: Any, examples: list[Example], background: Sequence[Example], lr: float, seed: int) -> None:
    """Train the parameters that require a gradient. Each step replays one sequence of `background`."""
    rng, parameters = random.Random(seed), [param for param in model.parameters() if param.requires_grad]
    epochs = (rng.sample(examples, len(examples)) for _ in range(EPOCH_COUNT))
    batches = list(itertools.batched(itertools.chain.from_iterable(epochs), BATCH_SIZE))
    optimizer = torch.optim.AdamW(parameters, lr, weight_decay=0, fused=True)
    schedule = get_wsd_schedule(
        optimizer, len(batches) // 20, len(batches) // 2, len(batches), decay_type="linear"
    )
    for step, batch in enumerate(batches):
        replayed = [background[step % len(background)]] if background else []
        losses = F.cross_entropy(*compute_answer_logits(model, [*batch, *replayed]), reduction="none")
        answer_count = sum(example.answer_length for example in batch)
        (losses[:answer_count].mean() + losses[answer_count:].sum() / REPLAY_LENGTH).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
