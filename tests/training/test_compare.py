"""`peerage compare`."""

import json
import math
import shutil

import pytest
from training.run_helpers import PNG_SIGNATURE

from peerage.experiments import compare

pytestmark = pytest.mark.slow

NAME_COLUMN, LR_COLUMN, STEPS_COLUMN, FLOPS_COLUMN, SECONDS_COLUMN = 0, 5, 6, 7, 8


def parse_table_rows(output):
    """Return the cells of the Markdown table in `output`, without its header."""
    lines = [line for line in output.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_a_variant_that_exceeds_the_time_budget_is_retrained_with_fewer_steps(
    cli, tiny_train_command, tmp_path, monkeypatch
):
    train_and_evaluate = compare._train_and_evaluate

    def train_with_fake_timing(config, run, corpus):
        seconds_per_step = {"dense": 1, "peer": 2}[config.ffn]
        return train_and_evaluate(config, run, corpus) | {"seconds": config.steps * seconds_per_step}

    monkeypatch.setattr(compare, "_train_and_evaluate", train_with_fake_timing)
    # The untrained model's step appears to be as fast as the dense one.
    monkeypatch.setattr(
        compare,
        "measure_step_seconds",
        lambda _, corpus, checkpoints: {"dense": 1, "peer": 2 if checkpoints else 1},
    )
    flags = ["--steps", 8, "--eval-every", 2, "--lr-factors", 1, "--kinds", "peer", "--budget", "time"]
    flags += ["--max-dense-budget", 1]
    rows = parse_table_rows(cli("compare", *tiny_train_command[3:], *flags, "--out", tmp_path))
    assert [(row[STEPS_COLUMN], row[SECONDS_COLUMN]) for row in rows] == [("8", "8"), ("4", "8")]


def test_compare_gives_all_variants_equal_flops_and_resumes(
    cli, run_failing_cli, tiny_train_command, tmp_path
):
    command = ["compare", *tiny_train_command[3:], "--steps", 12, "--eval-every", 4, "--out", tmp_path]
    command += ["--lr-factors", 0.001, 1, "--kinds", "peer", "--expert-counts", 256, "--max-dense-budget", 1]
    rows = parse_table_rows(cli(*command))
    assert [row[NAME_COLUMN] for row in rows] == ["dense", "peer", "peer-256"]
    assert [row[LR_COLUMN] for row in rows] == ["0.006"] * 3
    flops = [float(row[FLOPS_COLUMN]) for row in rows]
    assert flops == pytest.approx([flops[0]] * 3, rel=1 / 12)
    for name in "curves.png", "experts.png":
        assert (tmp_path / name).read_bytes().startswith(PNG_SIGNATURE)

    assert "already exists" in run_failing_cli(*command)
    assert "a different --lr" in run_failing_cli(*command, "--resume", "--lr", 3)
    shutil.rmtree(tmp_path / "peer-lr0.006-seed1")
    resumed_rows = parse_table_rows(cli(*command, "--resume"))
    assert [row[:SECONDS_COLUMN] for row in resumed_rows] == [row[:SECONDS_COLUMN] for row in rows]


def test_speedup_comes_from_complete_dense_runs_with_their_own_learning_rates(
    cli, tiny_train_command, tmp_path, monkeypatch
):
    """The loss falls linearly in log(steps), and one n-gram step is worth three dense ones."""
    train_and_evaluate, trials = compare._train_and_evaluate, set()

    def train_with_known_losses(config, run, corpus):
        trials.add((config.ffn, config.steps, config.lr))
        best_lr = 0.004 if config.steps < 8 else 0.002
        loss = 9 - math.log(config.steps * (3 if config.ffn == "ngram" else 1)) + (config.lr != best_lr)
        known_results = {"tuning_loss": loss, "perplexity": math.exp(loss)}
        return train_and_evaluate(config, run, corpus) | known_results

    monkeypatch.setattr(compare, "_train_and_evaluate", train_with_known_losses)
    monkeypatch.setattr(compare, "measure_step_seconds", lambda *_: {"dense": 1, "ngram": 0.5})
    flags = [
        "--budget",
        "steps",
        "--fixed-lr-kinds",
        "ngram",
        "--steps",
        2,
        "--lr",
        0.004,
        "--lr-factors",
        0.5,
        1,
        "--seeds",
        1,
        "--kinds",
        "ngram",
    ]
    output = cli("compare", *tiny_train_command[3:], *flags, "--max-dense-budget", 16, "--out", tmp_path)
    assert [(row[NAME_COLUMN], *row[-2:]) for row in parse_table_rows(output)] == [
        ("dense", "1.00×", "1.00×"),
        ("ngram", "0.50×", "6.00×"),
        ("dense, 4 steps", "1.00×", "1.00×"),
        ("dense, 8 steps", "1.00×", "1.00×"),
    ]
    assert [trial for trial in trials if trial[0] == "ngram"] == [("ngram", 2, 0.004)]
    assert {trial[1:] for trial in trials if trial[0] == "dense"} == {
        (steps, lr) for steps in (2, 4, 8) for lr in (0.002, 0.004)
    }
    assert "an end of --lr-factors" in output
    assert (tmp_path / "speedup.png").read_bytes().startswith(PNG_SIGNATURE)


def test_plan_of_format_2_resumes_with_its_own_defaults(cli, tiny_train_command, tmp_path):
    command = ["compare", *tiny_train_command[3:], "--steps", 2, "--lr-factors", 1, "--seeds", 1]
    command += ["--max-dense-budget", 1, "--out", tmp_path]
    old_defaults = ["--kinds", "peer", "--backbone", "haiku", "--optimizer", "adamw", "--lr", 0.004]
    rows, path = parse_table_rows(cli(*command, *old_defaults)), tmp_path / "comparison.json"
    plan = json.loads(path.read_text())
    for name in "backbone", "optimizer", "placement", "ngram_orders", "fixed_lr_kinds", "max_dense_budget":
        del plan["asked"][name]
    path.write_text(json.dumps(plan))
    resumed_rows = parse_table_rows(cli(*command, "--resume"))
    assert [row[:SECONDS_COLUMN] for row in resumed_rows] == [row[:SECONDS_COLUMN] for row in rows]
