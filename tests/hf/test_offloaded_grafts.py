"""Grafts whose tables are offloaded, on an emulated accelerator."""

import pytest
import torch
from device_emulation import DEVICE, emulate_device
from torch.testing import assert_close

import peerage
from peerage.hf import graft, load_graft, save_graft

pytestmark = pytest.mark.slow


def test_graft_is_finetuned_and_loaded_without_a_table_on_the_device(cli, base_directory, prose, tmp_path):
    (text_path := tmp_path / "text.txt").write_text(prose[:1000], encoding="utf-8")
    command = ["finetune", base_directory, "--data", text_path, "--background", text_path, "--steps", 2]
    command += ["--background-tokens", 256, "--batch-size", 2, "--num-experts", 900, "--method", "sparse"]
    tokens = torch.tensor([[1, 2, 3]])
    with emulate_device() as device_mode:
        cli(*command, "--out", tmp_path / "graft", "--device", DEVICE, "--offload-tables")
        model = peerage.load(tmp_path / "graft", DEVICE, offload_tables=True)
        actual = model(tokens.to(DEVICE)).cpu()
    assert (900, 32) not in device_mode.shapes
    assert all(table.any() for table in peerage.split_parameters(model)[0])
    assert_close(actual, peerage.load(tmp_path / "graft")(tokens))


def test_saved_model_is_evaluated_with_offloaded_tables(cli, build_base, hf_tokenizer, prose, tmp_path):
    (text_path := tmp_path / "text.txt").write_text(prose[:100], encoding="utf-8")
    model = graft(build_base("llama"), num_experts=900, layer="ngram")
    torch.nn.init.normal_(peerage.split_parameters(model)[0][-1])
    for component in peerage.offload_tables(model), hf_tokenizer:
        component.save_pretrained(tmp_path / "model")
    command = ["eval", tmp_path / "model", "--data", text_path]
    with emulate_device() as device_mode:
        actual = cli(*command, "--device", DEVICE, "--offload-tables")
    assert (900, 32) not in device_mode.shapes
    assert actual == cli(*command, "--device", "cpu")


def test_reloading_a_quantized_graft_keeps_it_offloaded(build_base, tmp_path):
    save_graft(peerage.quantize(graft(build_base(), num_experts=900)), tmp_path)
    with emulate_device():
        model = peerage.offload_tables(load_graft(build_base(), tmp_path)).to(DEVICE)
        tables, _ = peerage.split_parameters(load_graft(model, tmp_path))
    assert [table.device.type for table in tables] == ["cpu", "cpu"]
