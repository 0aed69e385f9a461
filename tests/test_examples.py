import re
import runpy
from pathlib import Path

import pytest
import torch
from helpers import run_ranks

ROOT = Path(__file__).parents[1]
EXAMPLES_DIRECTORY = ROOT / "examples"


@pytest.fixture
def run_example(capsys):
    """Run a script in this process, assert that it prints a result, and return its global variables."""

    def run_script(filename):
        namespace = runpy.run_path(str(EXAMPLES_DIRECTORY / filename), run_name="__main__")
        assert capsys.readouterr().out
        return namespace

    return run_script


def test_replace_ffn_reduces_loss_with_row_updates(run_example):
    namespace = run_example("replace_ffn.py")
    assert namespace["losses"][-1] < namespace["losses"][0] / 4
    table_state = namespace["optimizer"].state[namespace["model"][1].ffn.up.weight]
    assert table_state["moments"].any()


def test_gpt_generalizes_with_one_optimizer_for_matrices_and_tables(run_example):
    namespace = run_example("train_gpt.py")
    assert namespace["validation_losses"][-1] < namespace["validation_losses"][0] - 2
    block, optimizer = namespace["model"].blocks[0], namespace["optimizer"]
    muon_params = {
        param for group in optimizer.param_groups if group.get("muon") for param in group["params"]
    }
    assert block.mlp[0].weight in muon_params
    assert not muon_params & {namespace["model"].head.weight, block.experts.up.weight}
    assert optimizer.state[block.experts.up.weight]["moments"].any()


def test_custom_layer_reduces_loss_and_records_routing(run_example):
    namespace = run_example("build_custom_layer.py")
    assert namespace["losses"][-1] < namespace["losses"][0] / 4
    assert 0.1 < namespace["layer_stats"].usage <= 1


def test_converted_layers_match_peer_pytorch(run_example):
    namespace = run_example("convert_peer_pytorch.py")
    expected = dict.fromkeys(["module", "state dict"], namespace["expected"])
    torch.testing.assert_close(namespace["outputs"], expected, rtol=1e-4, atol=1e-4)


def test_quantized_layers_are_smaller_and_close_to_fp32(run_example):
    namespace = run_example("quantize_for_inference.py")
    # A row of 128 columns has one 2-byte scale at 8 bits, and four at 4 bits.
    assert namespace["size_ratios"] == {8: (128 + 2) / 512, 4: (64 + 8) / 512}
    errors = namespace["relative_errors"]
    assert 0 < errors[8] < 0.02 < errors[4] < 0.2


def test_graft_reduces_loss_with_frozen_base_and_reloads_exactly(run_example):
    namespace = run_example("graft_transformers_model.py")
    assert namespace["losses"][-1] < namespace["losses"][0] - 0.5
    assert namespace["logit_difference"] == 0
    for name, expected in namespace["base_model"].named_parameters():
        assert torch.equal(namespace["model"].get_parameter(name), expected)


@pytest.mark.slow
def test_sharded_training_splits_columns_and_reduces_loss():
    for rank, output in enumerate(run_ranks(2, EXAMPLES_DIRECTORY / "train_sharded.py")):
        match = re.fullmatch(rf"rank {rank}: 32 of 64 columns, loss: (\S+) -> (\S+)\n", output)
        assert match, output
        assert float(match[2]) < float(match[1]) / 4


@pytest.mark.parametrize("path", sorted(EXAMPLES_DIRECTORY.glob("*.py")), ids=lambda path: path.name)
def test_example_is_indexed_and_tested(path):
    assert f"(../examples/{path.name})" in (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    assert f'"{path.name}"' in Path(__file__).read_text(encoding="utf-8")
