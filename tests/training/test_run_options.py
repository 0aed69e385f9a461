"""`--config`, `--init-from`, `--keep-checkpoints`, the throughput metrics and `--wandb`."""

import hashlib
import json
import shutil
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import peerage
from peerage.cli.train import OPTION_TYPES
from peerage.runs.metrics import read_metrics
from peerage.runs.option_files import read_option_file
from peerage.runs.training_run import TrainingRun
from peerage.training.budget import count_step_flops
from peerage.utils.devices import get_peak_tflops


@pytest.fixture
def train(cli, tiny_train_command):
    return lambda *flags: cli(*tiny_train_command, "--ffn", "ngram", *flags)


def read_checkpoint(run_directory):
    return safetensors.torch.load_file(run_directory / "checkpoint.safetensors")


def assert_same_checkpoint(actual_directory, expected_directory):
    assert_close(read_checkpoint(actual_directory), read_checkpoint(expected_directory), rtol=0, atol=0)


def test_a_toml_file_and_a_stored_config_reproduce_the_flags(cli, train, prose_path, tmp_path):
    train("--steps", 2, "--lr", 1, "--no-shift-keys", "--out", tmp_path / "flags")
    toml = f"""\ufeffpreset = "tiny"
        data = '{prose_path}'
        out = '{tmp_path / "toml"}'
        steps = 1e3
        device = "cpu"
        [model]
        ffn = "ngram"
        shift-keys = false
        [optimizer]
        lr = 1
    """
    (tmp_path / "run.toml").write_text(toml, encoding="utf-8", newline="\r\n")
    cli("train", "--config", tmp_path / "run.toml", "--steps", 2)
    cli("train", "--config", tmp_path / "flags" / "config.json", "--out", tmp_path / "json")
    for name in "toml", "json":
        assert (tmp_path / name / "config.json").read_text() == (
            tmp_path / "flags" / "config.json"
        ).read_text()
        assert_same_checkpoint(tmp_path / name, tmp_path / "flags")


def test_finetune_accepts_its_stored_config(cli, trained_run, prose_path, tmp_path):
    flags = ["--data", prose_path, "--background", prose_path, "--background-tokens", 256, "--steps", 2]
    cli("finetune", trained_run, *flags, "--out", tmp_path / "flags")
    flags = [
        "--config",
        tmp_path / "flags" / "finetune.json",
        "--checkpoint-every",
        1,
        "--keep-checkpoints",
        1,
    ]
    cli("finetune", *flags, "--out", tmp_path / "json")
    assert_same_checkpoint(tmp_path / "json", tmp_path / "flags")
    assert peerage.load(tmp_path / "json" / "checkpoints" / "step-000001").complete("the", 1, temperature=0)


def test_a_config_of_an_earlier_format_keeps_its_implied_options(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 1, "text_sha256": "0", "shards": 2}')
    options = read_option_file(str(tmp_path / "config.json"), OPTION_TYPES)
    assert options["activation"] == "gelu"
    assert "shards" not in options


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stpes = 3", "unknown option 'stpes'; did you mean steps?"),
        ('steps = "3"', "steps must be an integer, not '3'"),
        ("steps = true", "steps must be an integer, not True"),
        ("steps = 0", "--steps must be at least 1"),
        ('compile = "false"', "compile must be true or false"),
        ('preset = "Tiny"', "preset must be one of tiny, "),
        ("data = [1]", "data must be a string"),
        ("batch-size = 1\n[a]\nbatch_size = 2", "batch_size is set twice"),
        ("steps: 3", "not valid TOML"),
        ("", "contains no options"),
    ],
)
def test_an_invalid_config_error_names_the_key(run_failing_cli, tmp_path, content, message):
    (tmp_path / "run.toml").write_text(content)
    assert message in run_failing_cli("train", "--config", tmp_path / "run.toml", "--out", tmp_path / "run")


def test_init_from_starts_from_the_weights_and_the_tokenizer(cli, trained_run, prose, tmp_path):
    source, run_directory = shutil.copytree(trained_run, tmp_path / "source"), tmp_path / "run"
    (tmp_path / "other.txt").write_text(prose[:9000].upper(), encoding="utf-8")
    flags = ["--data", tmp_path / "other.txt", "--steps", 1, "--lr", 0, "--table-lr", 0, "--context", 32]
    assert "from step 0" in cli("train", "--init-from", source, *flags, "--out", run_directory)
    actual, expected = peerage.load(run_directory), peerage.load(trained_run)
    assert_close(dict(actual.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0)
    assert actual.tokenizer.to_json() == expected.tokenizer.to_json()
    shutil.rmtree(source)
    assert "from step 1" in cli("train", "--resume", "--steps", 2, "--out", run_directory)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--no-shift-keys", "its weights require --shift-keys True, not False"),
        ("--preset small", "its weights require"),
        ("--vocab-size 999", "--vocab-size cannot change"),
    ],
)
def test_init_from_rejects_another_model(run_failing_cli, trained_run, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("peerage.training.budget.get_free_memory", lambda device: 2**40)
    command = ["train", "--init-from", trained_run, "--out", tmp_path / "run", *flags.split()]
    assert message in run_failing_cli(*command)
    assert not (tmp_path / "run").exists()


def test_kept_checkpoints_are_runs_that_resume(cli, train, tmp_path):
    run_directory = tmp_path / "run"
    train("--steps", 4, "--checkpoint-every", 1, "--keep-checkpoints", 2, "--out", run_directory)
    kept = sorted((run_directory / "checkpoints").iterdir())
    assert [path.name for path in kept] == ["step-000002", "step-000003"]
    expected = shutil.copytree(run_directory, tmp_path / "expected")
    assert "from step 2" in cli("train", "--resume", "--out", kept[0], "--keep-checkpoints", 0)
    assert_same_checkpoint(kept[0], expected)
    assert_same_checkpoint(kept[1], expected / "checkpoints" / kept[1].name)

    cli("train", "--resume", "--out", run_directory, "--steps", 5, "--keep-checkpoints", 1)
    names = sorted(path.name for path in (run_directory / "checkpoints").iterdir())
    assert names == ["step-000002", "step-000004"]  # The first now holds later training, so it stays.


def test_throughput_metrics_match_their_definitions(train, tmp_path):
    train(
        "--steps", 20, "--warmup", 0.1, "--cooldown", 0.2, "--lr", 0.01, "--peak-tflops", 2, "--out", tmp_path
    )
    records, model = read_metrics(tmp_path / "metrics.jsonl"), peerage.load(tmp_path)
    step_tokens = model.config.batch_size * model.config.context
    assert [record["lr"] for record in records] == pytest.approx([0.005, 0.01, 0.0025])
    assert [record["tokens"] for record in records] == [step_tokens, 10 * step_tokens, 20 * step_tokens]
    step_seconds = step_tokens / records[2]["tokens_per_second"]
    assert 10 * step_seconds == pytest.approx(records[2]["seconds"] - records[1]["seconds"], abs=2e-3)
    step_flops = count_step_flops(model.config, model.vocab_size)
    assert records[2]["mfu"] == pytest.approx(step_flops / step_seconds / 2e12, rel=1e-2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
    ],
)
def test_peak_tflops_is_known_only_for_the_exact_gpu_model(monkeypatch, name, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert get_peak_tflops(torch.device("cuda")) == expected


@pytest.mark.slow
def test_wandb_receives_the_metrics_and_resumes_the_same_run(cli, train, tmp_path, monkeypatch):
    import wandb

    for name in "CONFIG_DIR", "CACHE_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_directory = tmp_path / "run"
    try:
        train("--steps", 1, "--wandb", "--out", run_directory)
        cli("train", "--resume", "--steps", 2, "--out", run_directory)
    finally:
        wandb.teardown()
    paths = list(run_directory.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in paths} == {f"run-{(run_directory / 'wandb-id.txt').read_text()}.wandb"}
    content = b"".join(path.read_bytes() for path in paths)
    for name, value in read_metrics(run_directory / "metrics.jsonl")[-1].items():
        assert name.encode() in content
        assert str(value).removesuffix(".0").encode() in content  # W&B writes 2.0 as 2.


def test_a_missing_wandb_account_is_reported_before_anything_is_written(
    run_failing_cli, tiny_train_command, tmp_path, monkeypatch
):
    import wandb

    def fail_login():
        raise wandb.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "setup", lambda: Mock(settings=Mock(mode="online")))
    monkeypatch.setattr(wandb, "login", fail_login)
    assert "WANDB_MODE=offline" in run_failing_cli(*tiny_train_command, "--wandb", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_text_field_that_selects_nothing_is_an_error(
    run_failing_cli, tiny_train_command, trained_run, prose_path, tmp_path
):
    for command in (
        [*tiny_train_command, "--out", tmp_path / "run"],
        ["eval", trained_run, "--data", prose_path],
        ["finetune", trained_run, "--data", prose_path, "--out", tmp_path / "run"],
    ):
        assert "--text-field body selects nothing" in run_failing_cli(*command, "--text-field", "body")


def test_a_run_of_version_0_3_resumes_on_the_files_that_it_selected(cli, prose, tmp_path):
    data_directory, run_directory = tmp_path / "data", tmp_path / "run"
    data_directory.mkdir()
    documents = ["About", prose[:9000].strip()]
    (data_directory / "README.md").write_text(documents[0])
    (data_directory / "a.jsonl").write_text(json.dumps({"text": documents[1]}))
    cli("train", "--preset", "tiny", "--data", data_directory / "*", "--steps", 1, "--out", run_directory)
    expected = hashlib.sha256(b"".join(text.encode() + b"\xff" for text in documents)).hexdigest()
    assert TrainingRun(run_directory).read_config()[1] == expected

    (data_directory / "b.csv").write_text("text\nskipped by that version")
    assert "from step 1" in cli(
        "train", "--resume", "--data", data_directory, "--steps", 2, "--out", run_directory
    )
