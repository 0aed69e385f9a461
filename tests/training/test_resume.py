"""Checkpointing and `--resume` after signals and errors, and the checks on an existing run directory."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from training.run_helpers import assert_runs_equal, read_files, read_untimed_metrics

import peerage
from peerage.cli import main
from peerage.runs.training_run import TrainingRun
from peerage.training.pretraining import PretrainingJob


@pytest.fixture(scope="module")
def long_train_command(tiny_train_command):
    return [*tiny_train_command, "--steps", "120", "--checkpoint-every", "7", "--table-dtype", "bfloat16"]


@pytest.fixture(scope="module")
def uninterrupted_run(long_train_command, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    assert main([*long_train_command, "--out", str(run_directory)]) == 0
    return run_directory


@pytest.mark.slow
@pytest.mark.parametrize(
    "signum", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda signum: signum.name
)
def test_a_run_resumed_after_a_signal_equals_an_uninterrupted_run(
    cli, long_train_command, uninterrupted_run, tmp_path, signum
):
    command = [sys.executable, "-m", "peerage", *long_train_command, "--out", tmp_path]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        while len(read_untimed_metrics(tmp_path)) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signum)
        stderr = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    is_catchable = signum != signal.SIGKILL
    assert process.returncode == (130 if is_catchable else -signal.SIGKILL)
    assert ("saved step" in stderr) == is_catchable

    with (tmp_path / "metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('{"step": 11')  # A line that a crash truncated.
    output = cli("train", "--resume", "--out", tmp_path)
    if is_catchable:
        saved_step = int(stderr.partition("saved step ")[2].split()[0])
        assert f"from step {saved_step}\n" in output
    assert_runs_equal(tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(
    cli, run_failing_cli, tiny_train_command, trained_run, tmp_path, monkeypatch
):
    def fail_fsync_of_second_checkpoint(descriptor):
        temporary_files = tmp_path.glob("checkpoint.safetensors.partial/*")
        if any(temporary_files) and (tmp_path / "checkpoint.safetensors").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync_of_second_checkpoint)
        message = run_failing_cli(*tiny_train_command, "--out", tmp_path, "--checkpoint-every", 15)
    assert "No space left" in message
    assert "from step 15" in cli("train", "--resume", "--out", tmp_path)
    assert_runs_equal(tmp_path, trained_run)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_finite_checkpoint(
    run_failing_cli, tiny_train_command, tmp_path, monkeypatch
):
    original_run_step = PretrainingJob.run_step

    def run_step_and_inject_nan(job, step):
        result = original_run_step(job, step)
        job.model.head.weight.data[0] += torch.nan if step == 10 else 0
        return result

    monkeypatch.setattr(PretrainingJob, "run_step", run_step_and_inject_nan)
    message = run_failing_cli(*tiny_train_command, "--out", tmp_path, "--checkpoint-every", 5)
    assert "the checkpoint of step 5 is kept" in message
    assert all(param.isfinite().all() for param in peerage.load(tmp_path).parameters())


def test_conflicting_commands_are_rejected_and_leave_the_run_unchanged(
    run_failing_cli, tiny_train_command, trained_run, tmp_path, prose
):
    original_files, resume_command = read_files(trained_run), ["train", "--resume", "--out", trained_run]
    (tmp_path / "other.txt").write_text(prose + "more", encoding="utf-8")
    assert "already exists" in run_failing_cli(*tiny_train_command, "--out", trained_run)
    assert "already exists" in run_failing_cli(*tiny_train_command, "--out", tmp_path, "--resume")
    message = run_failing_cli(*resume_command, "--num-experts", 1024)
    assert "--num-experts 4096, and cannot resume with 1024" in message
    message = run_failing_cli(*resume_command, "--data", tmp_path / "other.txt")
    assert f"--data {tmp_path / 'other.txt'} differs" in message
    assert "checkpoint step 40 exceeds --steps 30" in run_failing_cli(*resume_command, "--steps", 30)
    with TrainingRun(trained_run).lock():
        assert "another process is writing" in run_failing_cli(*resume_command)
    assert read_files(trained_run).items() - {(".lock", b"")} == original_files.items() - {(".lock", b"")}


def test_a_run_inside_its_data_directory_resumes_with_its_saved_config(
    cli, run_failing_cli, prose_path, tmp_path
):
    shutil.copy(prose_path, tmp_path)
    run_directory = tmp_path / "run"
    cli("train", "--preset", "tiny", "--data", tmp_path, "--steps", 2, "--out", run_directory)
    assert "from step 2" in cli("train", "--preset", "tiny", "--resume", "--out", run_directory)
    assert read_untimed_metrics(run_directory)[-1]["step"] == 2
    message = run_failing_cli("train", "--preset", "small", "--resume", "--out", run_directory)
    assert "cannot resume with" in message


def test_a_finished_run_can_be_extended_after_its_data_moved(cli, trained_run, prose_path, tmp_path):
    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    moved_data = shutil.copy(prose_path, tmp_path)
    cli("train", "--resume", "--out", run_directory, "--steps", 50, "--data", moved_data)
    assert read_untimed_metrics(run_directory)[:-1] == read_untimed_metrics(trained_run)


def truncate_bytes(data):
    return data[:-9]


def make_json_updater(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("checkpoint.safetensors", truncate_bytes, "is corrupt"),
        ("config.json", truncate_bytes, "not a valid training config"),
        ("config.json", make_json_updater(format_version=99), "format version 99"),
        ("config.json", make_json_updater(num_experts=64), "missing or mismatched key"),
        ("config.json", make_json_updater(num_layers=1, ffn="dense"), "unexpected key"),
        ("tokenizer.json", truncate_bytes, "not a valid tokenizer.json"),
    ],
)
def test_loading_a_corrupt_run_reports_the_cause(
    run_failing_cli, trained_run, tmp_path, file_name, corrupt, message
):
    path = shutil.copytree(trained_run, tmp_path / "run") / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    assert message in run_failing_cli("generate", path.parent)
