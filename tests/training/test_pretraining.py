"""`peerage train` in one process."""

import functools

import numpy as np
import pytest
import torch
from training.run_helpers import assert_runs_equal, read_untimed_metrics

import peerage
from peerage.evaluation.loss import evaluate
from peerage.runs.metrics import read_metrics
from peerage.runs.training_run import TrainingRun


def read_losses(run_directory):
    return [record["loss"] for record in read_untimed_metrics(run_directory)]


@pytest.mark.slow
def test_training_reduces_the_loss_and_is_deterministic_for_a_seed(
    cli, tiny_train_command, trained_run, tmp_path
):
    output = cli(*tiny_train_command, "--out", tmp_path / "same_seed")
    for expected in "validation loss", "expert usage", "Generated sample", str(tmp_path / "same_seed"):
        assert expected in output
    assert_runs_equal(tmp_path / "same_seed", trained_run)
    records = read_untimed_metrics(trained_run)
    assert [record["step"] for record in records] == [1, 10, 20, 30, 40]
    assert records[-1]["val_loss"] < records[0]["loss"] / 3
    cli(*tiny_train_command, "--out", tmp_path / "other_seed", "--seed", 1)
    assert read_untimed_metrics(tmp_path / "other_seed") != records


@pytest.mark.parametrize(
    "flags",
    [
        "--ffn lora",
        "--ffn ngram --backbone modern --optimizer muon --ffn-blocks 0 1 --share-tables --precision bf16",
        "--ffn ngram-embedding --ngram-orders 2 2",
        "--query-source both --placement replace",
        "--ffn moe --moe-experts 4 --backbone modern --optimizer muon",
        "--ffn moe --moe-experts 4",
        "--ffn pkm --query-norm batch",
        "--ffn dense --positions learned --no-shift-keys --tensorboard",
        "--ffn-blocks 0 1 --share-tables --table-dtype bfloat16 --precision bf16",
    ],
)
@pytest.mark.slow
def test_each_architecture_trains_and_reloads_with_the_same_loss(cli, tiny_train_command, tmp_path, flags):
    cli(*tiny_train_command, "--out", tmp_path, *flags.split())
    model, records = peerage.load(tmp_path), read_untimed_metrics(tmp_path)
    assert records[-1]["val_loss"] < records[0]["loss"] / 2
    validation_ids = TrainingRun(tmp_path).get_validation_tokens(model.tokenizer).ids
    assert evaluate(model, validation_ids).loss == pytest.approx(records[-1]["val_loss"])


def test_kernel_losses_match_the_reference_backend(cli, tiny_train_command, trained_run, tmp_path):
    with peerage.use_backend("reference"):
        cli(*tiny_train_command, "--out", tmp_path)
    assert read_losses(tmp_path) == pytest.approx(read_losses(trained_run), rel=0.01)


def test_gradient_accumulation_matches_a_single_batch(cli, tiny_train_command, trained_run, tmp_path):
    cli(*tiny_train_command, "--out", tmp_path, "--accumulation", 3)
    actual, expected = read_untimed_metrics(tmp_path)[0], read_untimed_metrics(trained_run)[0]
    for name in "loss", "grad_norm":
        assert actual[name] == pytest.approx(expected[name], rel=1e-5)


@pytest.mark.slow
def test_compiled_training_matches_eager_training(cli, tiny_train_command, tmp_path, monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    # tests/layers/test_compile.py covers Inductor, which is much slower to compile.
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    command = [*tiny_train_command, "--num-layers", 1, "--steps", 3, "--eval-every", 1]
    cli(*command, "--out", tmp_path / "eager")
    assert backend.frame_count == 0
    cli(*command, "--out", tmp_path / "compiled", "--compile")
    assert backend.frame_count > 0

    actual, expected = (read_untimed_metrics(tmp_path / name) for name in ("compiled", "eager"))
    assert [record["step"] for record in actual] == [1, 2, 3]
    for name in "loss", "grad_norm", "val_loss":
        assert [record[name] for record in actual] == pytest.approx(
            [record[name] for record in expected], rel=1e-4
        )


def test_tensorboard_scalars_equal_the_metrics_file(cli, tiny_train_command, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli(*tiny_train_command, "--steps", 4, "--eval-every", 2, "--tensorboard", "--out", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    actual = {
        (name, event.step): event.value for name in events.Tags()["scalars"] for event in events.Scalars(name)
    }
    expected = {
        (name, record["step"]): float(np.float32(value))  # TensorBoard stores scalars as float32.
        for record in read_metrics(tmp_path / "metrics.jsonl")
        for name, value in record.items()
        if name != "step"
    }
    assert {("loss", 1), ("val_loss", 2), ("usage", 4)} <= expected.keys()
    assert actual == expected


@pytest.mark.slow
def test_ngram_run_works_with_every_command(cli, tiny_train_command, prose_path, tmp_path):
    run_directory, flags = tmp_path / "run", ["--ffn", "ngram", "--backbone", "modern", "--optimizer", "muon"]
    flags += ["--warmup", 0, "--cooldown", 0]
    cli(*tiny_train_command, *flags, "--out", tmp_path / "uninterrupted")
    cli(*tiny_train_command, *flags, "--steps", 20, "--out", run_directory)
    cli("train", "--resume", "--steps", 40, "--out", run_directory)
    assert read_losses(run_directory) == read_losses(tmp_path / "uninterrupted")
    assert "blocks.1.ffn" in cli("inspect", run_directory)
    cli("quantize", run_directory, "--out", tmp_path / "int8")
    texts = (
        peerage.load(path).complete("the cat", 4, temperature=0)
        for path in (run_directory, tmp_path / "int8")
    )
    assert len(set(texts)) == 1
    losses = peerage.finetune(run_directory, prose_path, tmp_path / "tuned", steps=5, background_tokens=256)
    assert losses["after"]["new"] != losses["before"]["new"]
