"""Files written by a release open with the outputs that the release computed.

`data/format1` was written by version 0.1.0, `data/format2` by 0.3.0 and `data/format3` by 0.4.0.
Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import PEER_pytorch
import pytest
import torch
from helpers import get_output
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import peerage
import peerage.hf
from peerage.runs.metrics import read_metrics

DATA_DIRECTORY = Path(__file__).parent / "data"
EXPECTED = load_file(DATA_DIRECTORY / "format2" / "expected.safetensors")


@pytest.fixture
def format1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA_DIRECTORY / "format1", tmp_path / "format1"))


@pytest.fixture
def format2(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA_DIRECTORY / "format2", tmp_path / "format2"))


def test_format1_run_evaluates_and_resumes(cli, format1):
    loss = json.loads(cli("eval", ".", "--json", "--device", "cpu"))["loss"]
    assert loss == pytest.approx(4.9620367, rel=1e-5)
    cli("train", "--resume", "--out", ".", "--steps", 30, "--device", "cpu")
    assert read_metrics(Path("metrics.jsonl"))[-1]["val_loss"] == pytest.approx(4.7928165, rel=1e-4)


@pytest.mark.parametrize("name", ["run", "quantized_run", "graft", "finetuned_graft"])
def test_format2_directory_opens_with_load(format2, name):
    assert_close(peerage.load(name)(EXPECTED["tokens"]), EXPECTED[name])


def test_format2_run_resumes(cli, format2):
    cli("train", "--resume", "--out", "run", "--steps", 30)
    loss = read_metrics(Path("run/metrics.jsonl"))[-1]["val_loss"]
    assert loss == pytest.approx(EXPECTED["resumed_run_loss"].item(), rel=1e-4)


@pytest.mark.parametrize("name", ["graft", "finetuned_graft"])
def test_format2_graft_loads_onto_its_base(format2, name):
    model = peerage.hf.load_graft(AutoModelForCausalLM.from_pretrained("base"), name)
    assert_close(model(EXPECTED["tokens"]).logits, EXPECTED[name])


@pytest.mark.parametrize("name", ["export", "grafted_model"])
def test_format2_directory_opens_with_from_pretrained(format2, name):
    model, loading_info = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    assert not any(loading_info.values())
    assert_close(model(EXPECTED["tokens"]).logits, EXPECTED[name])


def test_format3_subject_graft_loads_onto_its_base(format2):
    expected = load_file(DATA_DIRECTORY / "format3" / "expected.safetensors")
    model = peerage.load(DATA_DIRECTORY / "format3" / "subject_graft")
    assert_close(model(expected["tokens"]), expected["subject_graft"])
    base_logits = AutoModelForCausalLM.from_pretrained("base")(expected["tokens"]).logits
    assert 0 < (base_logits != model(expected["tokens"])).any(dim=2).sum() < expected["tokens"].numel()


ROUTING = {"heads": 2, "dim_key": 4}
EXPERTS = {"num_experts": 36, "num_experts_per_head": 4, **ROUTING}
MODULES = {
    "peer": lambda: peerage.PEER(8, pre_rmsnorm=True, **EXPERTS),
    "peer_tilt": lambda: peerage.PEER(
        8, activation=peerage.Tilt, router_lr_scale=0.0625, query_norm="batch", **EXPERTS
    ),
    "lora": lambda: peerage.PEERLora(8, num_experts=16, **ROUTING),
    "pkm": lambda: peerage.PKM(8, num_values=36, topk=4, gated=True, normalize_keys=False, **ROUTING),
    "pk": lambda: peerage.PK(8, num_keys=6, final_topk=4, **ROUTING),
    "attention": lambda: peerage.PKAttention(8, num_key_values=16, key_value_pk_topk=4, **ROUTING),
    "converted": lambda: peerage.from_peer_pytorch(PEER_pytorch.PEER(8, **EXPERTS)),
    "language_model": lambda: peerage.LanguageModel(
        peerage.Transformer(
            8, num_heads=2, num_layers=2, attn_size=4, rotary=True, shift_keys=True, **EXPERTS
        ),
        vocab_size=280,
        max_len=8,
    ),
}


def load_module(name):
    module = MODULES[name]().eval()
    module.load_state_dict(load_file(f"state_dicts/{name}.safetensors"))
    return module


@pytest.mark.parametrize("name", MODULES)
def test_format2_state_dict_loads_strictly(format2, name):
    inputs = EXPECTED["tokens" if name == "language_model" else "x"]
    assert_close(get_output(load_module(name)(inputs)), EXPECTED[f"state_dicts.{name}"])


def test_format2_optimizer_state_continues_training(format2):
    layer = load_module("peer")
    optimizer = peerage.RowAdamW(layer.parameters())
    optimizer.load_state_dict(torch.load("state_dicts/peer_optimizer.pt"))
    layer(EXPECTED["x"]).sin().sum().backward()
    optimizer.step()
    assert_close(layer(EXPECTED["x"]), EXPECTED["state_dicts.peer_after_step"])
