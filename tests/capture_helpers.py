"""The models that the tests train and decode from CUDA graphs, both real and emulated."""

from types import SimpleNamespace

import numpy as np
import torch

import peerage
from peerage.runs.checkpoint import restore_checkpoint, save_checkpoint
from peerage.runs.presets import PRESETS
from peerage.training.pretraining import PretrainingJob

VOCAB_SIZE = 40

TRAINING_CASES = {
    "dense": {"ffn": "dense", "backbone": "haiku", "positions": "learned", "optimizer": "adamw"},
    "ngram": {"ffn": "ngram", "accumulation": 2},
    "peer": {"ffn": "peer", "query_source": "both", "query_norm": "batch"},
    "bf16": {"ffn": "pkm", "table_dtype": "bfloat16", "precision": "bf16"},
    "moe": {"ffn": "moe", "moe_experts": 4, "precision": "bf16"},
}

_PEER_OPTIONS = {"num_experts": 64, "heads": 2, "num_experts_per_head": 4}
DECODING_CASES = {
    "peer": {"ffn": "peer", **_PEER_OPTIONS},
    "ngram": {"ffn": "ngram", "num_experts": 64, "rotary": True, "shift_keys": True},
    "pad_token": {"ffn": "ngram", "num_experts": 64, "orders": (1,), "shift_keys": True},
}


def create_job(name, device, **changes):
    """Return a tiny job on random tokens, whose learning rate differs at every step."""
    sizes = {"model_size": 16, "attn_size": 8, "context": 8, "batch_size": 3, "num_experts": 256}
    schedule = {"steps": 10, "warmup": 0.4, "cooldown": 0.7, "weight_decay": 0.1}
    options = {"device": device, "precision": "fp32", **sizes, **schedule}
    config = PRESETS["tiny"].replace(**options | TRAINING_CASES[name] | changes)
    corpus = SimpleNamespace(
        tokenizer=SimpleNamespace(vocab_size=VOCAB_SIZE, eos_token_id=0),
        train=SimpleNamespace(ids=np.random.default_rng(0).integers(VOCAB_SIZE, size=1000)),
    )
    return PretrainingJob(config, corpus)


def check_bitwise_resume(name, device, checkpoint_path):
    """The resumed job runs its first steps eagerly, where the original one replays its graph."""
    original, resumed = create_job(name, device), create_job(name, device)
    for step in range(1, 6):
        original.run_step(step)
    save_checkpoint(checkpoint_path, original.model, original.optimizer, 5)
    restore_checkpoint(checkpoint_path, resumed.model, resumed.optimizer)
    for step in range(6, 11):
        assert resumed.run_step(step).equal(original.run_step(step))


def build_decoder_model(name, device):
    options = {"ffn": "moe", "num_experts": 4} if name == "moe" else DECODING_CASES[name]
    transformer = peerage.Transformer(16, num_heads=2, num_layers=2, attn_size=8, device=device, **options)
    for table in peerage.split_parameters(transformer)[0]:
        torch.nn.init.normal_(table, std=0.3)
    pad_token = 1 if name == "pad_token" else None
    return peerage.LanguageModel(
        transformer, vocab_size=VOCAB_SIZE, max_len=12, pad_token=pad_token, eos_token=0
    )


def record_logits(model, prompt_length):
    """Return the logits of 24 decoding steps, which is twice `max_len`, on a fixed sequence of tokens."""
    device, generator = model.head.weight.device, torch.Generator().manual_seed(0)
    tokens = torch.randint(2, VOCAB_SIZE, (2, prompt_length + 24), generator=generator).to(device)
    tokens[0, : prompt_length // 2], tokens[1, prompt_length + 4] = 1, 0
    padding = torch.tensor([[prompt_length // 2], [0]], device=device) if prompt_length > 1 else None
    next_tokens = iter(tokens[:, prompt_length:].split(1, dim=1))
    recorded = []

    def record_and_select(logits, generator):
        recorded.append(logits)
        return next(next_tokens)

    stream = model.stream_tokens(tokens[:, :prompt_length], record_and_select, padding=padding)
    for _ in range(24):
        next(stream)
    return torch.stack(recorded)
