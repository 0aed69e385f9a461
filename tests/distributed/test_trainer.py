"""`peerage train` in several processes."""

import signal
import subprocess
import time

import pytest
from helpers import run_ranks, start_ranks

from peerage.runs.metrics import read_metrics

pytestmark = pytest.mark.slow

# `--timeout` also applies during startup, where the ranks can be seconds apart on a loaded machine.
TIMEOUT_SECONDS = 10


def read_metric_values(run_directory, name):
    return [record[name] for record in read_metrics(run_directory / "metrics.jsonl") if name in record]


def wait_for_metrics(run_directory, record_count, process):
    """Wait until the run has logged `record_count` records, or `process` has exited."""
    while len(read_metric_values(run_directory, "step")) < record_count and process.poll() is None:
        time.sleep(0.01)


@pytest.mark.parametrize(
    "flags",
    ["--query-norm batch", "--ffn moe --moe-experts 4", "--ffn ngram"],
    ids=["peer", "moe", "ngram"],
)
def test_metrics_are_independent_of_the_world_size(cli, tiny_train_command, tmp_path, flags):
    # With three sequences in two micro-batches, some ranks get an empty batch.
    command = [*tiny_train_command, *flags.split(), "--batch-size", 3, "--accumulation", 2, "--eval-every", 2]
    # A constant learning rate makes an extended run equal to a longer one.
    command += ["--warmup", 0, "--cooldown", 0, "--lr", 1e-3]
    distributed_run, single_process_run = tmp_path / "distributed", tmp_path / "single_process"
    main_output, other_output = run_ranks(
        2, "-m", "peerage", *command, "--steps", 2, "--out", distributed_run
    )
    assert "in 2 processes" in main_output
    assert "Generated sample" in main_output
    assert other_output == ""
    resume_command = ["train", "--resume", "--out", distributed_run]
    if "--ffn" not in flags:
        run_ranks(4, "-m", "peerage", *resume_command, "--steps", 4, "--shards", 2)
        run_ranks(3, "-m", "peerage", *resume_command, "--steps", 6)
    cli(*resume_command, "--steps", 8)
    cli(*command, "--steps", 8, "--out", single_process_run)
    for name in "loss", "grad_norm", "val_loss", "unevenness":
        expected = read_metric_values(single_process_run, name)
        assert read_metric_values(distributed_run, name) == pytest.approx(expected, rel=1e-3)


def test_a_rank_exits_when_its_peer_is_killed_and_the_run_resumes(cli, tiny_train_command, tmp_path):
    command = [*tiny_train_command, "--steps", 10_000, "--checkpoint-every", 5, "--out", tmp_path]
    with start_ranks(2, "-m", "peerage", *command, stderr=subprocess.PIPE) as (main_process, peer_process):
        wait_for_metrics(tmp_path, 2, main_process)
        peer_process.kill()
        assert "lost contact with another process" in main_process.communicate(timeout=60)[1]
        assert main_process.returncode == 1
    last_logged_step = read_metric_values(tmp_path, "step")[-1]
    output = cli("train", "--resume", "--out", tmp_path, "--steps", last_logged_step + 10)
    assert int(output.partition("from step ")[2].split()[0]) >= last_logged_step - 5


def test_a_rank_exits_after_the_timeout_when_its_peer_hangs(tiny_train_command, tmp_path):
    command = [*tiny_train_command, "--steps", 10_000, "--timeout", TIMEOUT_SECONDS, "--out", tmp_path]
    with start_ranks(2, "-m", "peerage", *command, stderr=subprocess.PIPE) as (main_process, peer_process):
        wait_for_metrics(tmp_path, 1, main_process)
        assert main_process.poll() is None, main_process.stderr.read()
        # Its sockets stay open, so only the timeout can detect this.
        peer_process.send_signal(signal.SIGSTOP)
        stderr = main_process.communicate(timeout=TIMEOUT_SECONDS + 60)[1]
        assert "lost contact with another process" in stderr
        assert f"Timed out waiting {TIMEOUT_SECONDS * 1000}ms" in stderr
        assert main_process.returncode == 1
