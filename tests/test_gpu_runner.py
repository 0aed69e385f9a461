"""The stages of `make gpu`."""

import psutil
import pytest
from gpu import Stage, create_stages, run_stages

HANGING_SCRIPT = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if os.fork() == 0:
    print(os.getpid())
time.sleep(60)
"""


@pytest.mark.slow
def test_stages_continue_after_a_failure_and_a_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu._TERMINATION_SECONDS", 0.1)
    stages = [
        Stage("first", 2, ["-c", "raise SystemExit('error message')"]),
        Stage("second", 0, ["-c", HANGING_SCRIPT]),
        Stage("first", 30, ["-c", "print('result')"]),
    ]
    assert not run_stages(stages, tmp_path)
    summary = (tmp_path / "summary.log").read_text()
    for expected in "first.log: failed with status 1", "second.log: timed out", "first.log: passed":
        assert expected in summary
    assert (tmp_path / "first.log").read_text() == "error message\nresult\n"
    worker_id = int((tmp_path / "second.log").read_text())
    assert not psutil.pid_exists(worker_id) or psutil.Process(worker_id).status() == psutil.STATUS_ZOMBIE


def test_stages_fit_in_eight_minutes(tmp_path):
    assert sum(stage.seconds for stage in create_stages(tmp_path, tiny=False)) <= 8 * 60 - 10
