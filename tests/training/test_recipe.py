"""The default recipe of `peerage train`."""

import json

import pytest
import torch
from training.run_helpers import assert_runs_equal

import peerage
from peerage.runs.config import FinetuneConfig
from peerage.runs.metrics import read_metrics
from peerage.runs.model import build_transformer
from peerage.runs.presets import PRESETS
from peerage.training.targets import RunTarget


def describe_blocks(config):
    with torch.device("meta"):
        transformer = build_transformer(config)
    layers = [[type(layer).__name__ for layer in (b.ffn, b.experts) if layer] for b in transformer.blocks]
    return ["+".join(names) for names in layers], [len(p) for p in peerage.split_parameters(transformer)[0]]


@pytest.mark.parametrize(
    ("preset", "ffn", "expected_layers", "table_count"),
    [
        ("laptop", "ngram", "NgramExperts NgramExperts MLP NgramExperts", 2),
        ("laptop", "dense", "MLP MLP MLP MLP", 0),
        ("laptop", "peer", "MLP MLP PEER MLP", 2),
        ("small", "ngram", "MLP+NgramExperts MLP MLP MLP+NgramExperts MLP MLP", 2),
        ("small", "peer", "MLP MLP MLP PEER MLP MLP", 2),
    ],
)
def test_default_placement(preset, ffn, expected_layers, table_count):
    assert PRESETS[preset].ffn == "ngram"
    assert describe_blocks(PRESETS[preset].replace(ffn=ffn)) == (
        expected_layers.split(),
        [2**20] * table_count,
    )


@pytest.fixture
def train(cli, prose_path, tmp_path):
    def run_command(name, *flags):
        cli(
            "train",
            "--preset",
            "tiny",
            "--data",
            prose_path,
            "--device",
            "cpu",
            *flags,
            "--out",
            tmp_path / name,
        )
        return tmp_path / name

    return run_command


def test_product_key_flag_selects_peer(train):
    config = json.loads((train("run", "--steps", 1, "--expert-heads", 2) / "config.json").read_text())
    assert (config["ffn"], config["expert_heads"]) == ("peer", 2)


def test_default_recipe_trains_and_resumes_bitwise(train):
    flags = "--cooldown", 0, "--eval-every", 10
    expected = train("uninterrupted", "--steps", 20, *flags)
    train("resumed", "--steps", 10, *flags)
    assert_runs_equal(train("resumed", "--steps", 20, *flags, "--resume"), expected)
    metrics = read_metrics(expected / "metrics.jsonl")
    assert metrics[-1]["val_loss"] < metrics[0]["loss"] / 2


def test_finetuning_scales_its_learning_rate_by_the_trained_rows(train):
    run_directory = train("run", "--steps", 1, "--num-experts", 65_536, "--table-lr", 0.01)
    target = RunTarget(FinetuneConfig(model=str(run_directory)), torch.device("cpu"))
    # Adagrad's first step has an RMS of the learning rate.
    assert target.get_row_scale(target.model.transformer.blocks[0].ffn.up) == pytest.approx(0.25, rel=0.02)


def test_layer_of_the_peer_paper_trains_on_the_haiku_backbone(train):
    flags = "--ffn peer --activation gelu --query-norm batch --backbone haiku --optimizer adamw --steps 30"
    metrics = read_metrics(train("run", *flags.split()) / "metrics.jsonl")
    assert metrics[-1]["val_loss"] < metrics[0]["loss"] / 2
