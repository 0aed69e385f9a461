"""`peerage quantize`."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from training.run_helpers import read_files

import peerage
from peerage.serialization import tensor_file


@pytest.mark.parametrize("bits", [8, 4])
def test_quantize_command_matches_the_quantize_function(
    cli, run_failing_cli, trained_run, tmp_path, bits, monkeypatch
):
    monkeypatch.setattr(tensor_file, "_SLICE_ELEMENTS", 50_000)
    original_files, quantized_run = read_files(trained_run), tmp_path / "quantized"
    cli("quantize", trained_run, "--bits", bits, "--out", quantized_run)
    assert read_files(trained_run) == original_files
    expected = peerage.quantize(peerage.load(trained_run), bits).state_dict()
    assert_close(peerage.load(quantized_run).state_dict(), expected, rtol=0, atol=0)
    original_perplexity, quantized_perplexity = (
        json.loads(cli("eval", run, "--json", "--device", "cpu"))["perplexity"]
        for run in (trained_run, quantized_run)
    )
    assert quantized_perplexity == pytest.approx(original_perplexity, rel={8: 0.001, 4: 0.005}[bits])

    assert "cannot be trained" in run_failing_cli("train", "--resume", "--out", quantized_run, "--steps", 50)
    assert "already quantized" in run_failing_cli("quantize", quantized_run, "--out", tmp_path / "second")
    assert "already exists" in run_failing_cli("quantize", trained_run, "--out", trained_run)
    assert not (tmp_path / "second").exists()


def test_quantize_rejects_a_nan_and_leaves_no_output(run_failing_cli, trained_run, tmp_path):
    path = shutil.copytree(trained_run, tmp_path / "source") / "checkpoint.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    name = "model.transformer.blocks.1.ffn.up.weight"
    tensors[name][7, 0] = torch.nan
    safetensors.torch.save_file(tensors, path, {"format_version": "2"})
    assert f"{name}: row 7" in run_failing_cli("quantize", path.parent, "--out", tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_quantize_can_be_retried_after_a_failed_write(
    cli, run_failing_cli, trained_run, tmp_path, monkeypatch
):
    def fail_copy(source, target):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", fail_copy)
        assert "No space left" in run_failing_cli("quantize", trained_run, "--out", tmp_path)
    cli("quantize", trained_run, "--out", tmp_path)
