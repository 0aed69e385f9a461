import numpy as np
import pytest
import torch
from helpers import get_output

from peerage.bench.baselines import UnsupportedCaseError
from peerage.bench.case import Case
from peerage.bench.implementations import build_implementation
from peerage.bench.results import read_results
from peerage.bench.runner import check_agreement

SMALL_CASE_FLAGS = "--dim 16 --num-experts 100 --k 4 --dim-key 8 --tokens 40 --seconds 0 --device cpu"


@pytest.mark.slow
def test_bench_times_each_implementation_and_saves_the_results(cli, tmp_path):
    results_path = tmp_path / "results.csv"
    flags = f"{SMALL_CASE_FLAGS} --keys default --implementations peer-pytorch dense roofline"
    output = cli("bench", *flags.split(), "--out", results_path)
    rows = read_results(results_path)
    assert [row["implementation"] for row in rows] == ["peerage", "peer-pytorch", "dense", "roofline"]
    assert all(row[name] > 0 for row in rows for name in ("forward_ms", "token_ms", "step_ms", "peak_gib"))
    assert cli("bench", "--show", results_path).splitlines()[0] == output.splitlines()[0]


@pytest.mark.parametrize(
    ("layer", "baseline_name"),
    [*((layer, "peer-pytorch") for layer in ("lora", "pk", "attention", "pkm")), ("peer", "pytorch")],
)
@pytest.mark.parametrize("k", [1, 4])
def test_baseline_output_matches_peerage(layer, baseline_name, k):
    case, x = Case(layer=layer, dim=16, num_experts=100, k=k, dim_key=8), torch.randn(2, 9, 16)
    if k == 1 and layer in ("attention", "pkm"):
        with pytest.raises(UnsupportedCaseError, match="ReLU"):
            build_implementation(baseline_name, case, x.device)
        return
    peerage_output, baseline_output = (
        get_output(build_implementation(name, case, x.device).module(x))
        for name in ("peerage", baseline_name)
    )
    torch.testing.assert_close(peerage_output, baseline_output)


def test_check_agreement_rejects_error_above_tolerance():
    with pytest.raises(ValueError, match="baseline output differs from peerage's"):
        check_agreement("baseline output", np.full((3, 2), 1.01), np.ones((3, 2)), "float32")


def test_results_file_may_omit_unused_columns(cli, tmp_path):
    results_path = tmp_path / "results.csv"
    results_path.write_text("machine,case,implementation,forward_ms\nm,c,peerage,2\nm,c,pytorch,5\n")
    assert "5.00 (2.5×)" in cli("bench", "--show", results_path)


@pytest.mark.parametrize("flag", ["--show", "--out"])
def test_results_file_with_old_column_is_rejected_with_upgrade_step(run_failing_cli, tmp_path, flag):
    results_path, content = tmp_path / "results.csv", "machine,case,contender,forward_ms\nm,c,stock,5\n"
    results_path.write_text(content)
    message = run_failing_cli("bench", *SMALL_CASE_FLAGS.split(), flag, results_path)
    assert "rename the column 'contender' to 'implementation'" in message
    assert "stock to pytorch" in message
    assert results_path.read_text() == content


def test_case_command_lists_only_non_default_flags():
    case = Case(layer="pkm", k=1, skewed=True)
    assert case.format_command() == "peerage bench --layer pkm --k 1 --skewed"
