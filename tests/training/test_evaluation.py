"""`peerage eval`."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

import peerage
from peerage.runs.metrics import read_metrics


def test_eval_rebuilds_the_validation_split_when_the_cache_is_empty(cli, trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("PEERAGE_CACHE", str(tmp_path))
    metrics = json.loads(cli("eval", trained_run, "--json", "--device", "cpu"))
    assert metrics["loss"] == pytest.approx(read_metrics(trained_run / "metrics.jsonl")[-1]["val_loss"])


def test_eval_metrics_match_their_definitions(cli, trained_run, tmp_path, prose):
    text, model = prose[:700].strip(), peerage.load(trained_run)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor(
        [model.tokenizer.eos_token_id, *model.tokenizer.encode(text), model.tokenizer.eos_token_id]
    )
    windows = zip(ids[:-1].split(model.max_len), ids[1:].split(model.max_len), strict=True)
    total_loss = sum(
        F.cross_entropy(model(inputs[None])[0], targets, reduction="sum").item()
        for inputs, targets in windows
    )
    token_count = len(ids) - 1
    expected = {
        "loss": total_loss / token_count,
        "perplexity": math.exp(total_loss / token_count),
        "bits_per_byte": total_loss / math.log(2) / len(text.encode()),
        "tokens": token_count,
    }
    actual = json.loads(cli("eval", trained_run, "--data", tmp_path, "--json", "--device", "cpu"))
    assert actual == pytest.approx(expected, rel=1e-5)
