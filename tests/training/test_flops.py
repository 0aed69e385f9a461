"""The FLOP counts that set the budgets of `compare` agree with `FlopCounterMode`."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import peerage
from peerage.ops import matmul
from peerage.runs.model import build_transformer
from peerage.runs.presets import PRESETS
from peerage.training.budget import count_step_flops

CONFIGS = [{"ffn": ffn} for ffn in ("dense", "moe", "peer", "pkm", "lora", "ngram")]
CONFIGS += [{"ffn": "peer", "query_source": "both", "backbone": "modern"}]
CONFIGS += [{"ffn_blocks": (0, 1), "share_tables": True, "num_experts": 1200, "query_norm": "batch"}]


@pytest.mark.parametrize("use_cpu_linear", [False, True])
@pytest.mark.parametrize("changes", CONFIGS, ids=lambda changes: changes.get("ffn", "shared"))
def test_count_step_flops_matches_flop_counter_mode(monkeypatch, changes, use_cpu_linear):
    monkeypatch.setattr(matmul, "_MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(matmul, "_SLOW_DTYPES", [torch.float32] * use_cpu_linear)
    config = PRESETS["tiny"].replace(batch_size=3, context=8, **changes)
    transformer, head = build_transformer(config), torch.nn.Linear(config.model_size, 50)
    optimizer = peerage.RowAdamW(transformer.parameters())
    with FlopCounterMode(display=False) as counter:
        embeddings = torch.randn(3, 8, config.model_size, requires_grad=True)
        head(transformer(embeddings, token_ids=torch.randint(50, (3, 8)))).sum().backward()
        optimizer.step()  # The row update computes the tables' gradients.
    counts = counter.get_flop_counts()["Global"]
    # PyTorch counts attention without the causal mask, and `count_step_flops` with it.
    attention_flops = 6 * (3 * 8) * config.num_layers * config.model_size * config.context
    counted_flops = sum(flops for op, flops in counts.items() if "attention" not in str(op))
    assert count_step_flops(config, vocab_size=50) == counted_flops + attention_flops
