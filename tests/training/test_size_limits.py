"""Upper bounds on size options, and the memory estimate."""

import itertools
import json
import math
import shutil

import pytest
import torch

import peerage
from peerage.layers.factoring import factorize_evenly
from peerage.runs.config import FinetuneConfig
from peerage.runs.model import build_transformer
from peerage.runs.presets import PRESETS
from peerage.training.background import get_background_tokens
from peerage.training.budget import estimate_memory

BACKBONE_SIZES = "vocab-size model-size num-layers num-heads attn-size widening-factor context batch-size"
SIZE_FLAGS = {
    "train": f"{BACKBONE_SIZES} num-experts expert-heads experts-per-head dim-key accumulation ffn-blocks",
    "train --ffn moe": "moe-experts",
    "compare": "model-size seeds expert-counts",
    "finetune model --data text": "context background-tokens batch-size num-experts",
    "bench": "dim heads num-experts k dim-key tokens",
}


@pytest.fixture(autouse=True)
def _isolate_working_directory_and_free_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("peerage.training.budget.get_free_memory", lambda device: 2**32)


@pytest.mark.parametrize("command", SIZE_FLAGS)
def test_a_huge_size_is_rejected_with_its_flag_and_limit(run_failing_cli, command):
    for name in SIZE_FLAGS[command].split():
        message = run_failing_cli(*command.split(), f"--{name}", 2**61 - 1)
        assert f"--{name} " in message
        assert "must be at most" in message or "must be from 0 to" in message


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --lr 1e300", "--lr must be at most 1e+30"),
        ("train --num-layers 1000000", "--num-layers must be at most 65536"),
        ("train --num-layers 65536", "--num-layers, "),
        ("train --model-size 16777216 --num-experts 1099511627776", "× --num-experts 1099511627776 must be"),
        ("train --batch-size 1000000000 --accumulation 1000000000", "free: lower --batch-size"),
        ("train --ffn peer --num-experts 1099511627689", "--num-experts 1099511627689 does not split"),
        ("compare --seed 4294967295", "with --seeds 2"),
        ("finetune model --data text --context 1000000000", "at most 16777216 without --background"),
        ("bench --tokens 1000000007 --device cpu", "free: lower --tokens"),
    ],
)
def test_an_infeasible_run_is_rejected_before_it_starts(run_failing_cli, tmp_path, command, expected):
    assert expected in run_failing_cli(*command.split())
    assert not list(tmp_path.iterdir())


def test_finetune_rejects_a_batch_that_exceeds_memory(run_failing_cli, trained_run, prose_path):
    assert "free: lower --batch-size" in run_failing_cli(
        "finetune", trained_run, "--data", prose_path, "--batch-size", 10**9
    )


def test_a_huge_context_does_not_lengthen_the_sampled_background(trained_run):
    config = FinetuneConfig(context=2**24, background_tokens=256)
    assert len(get_background_tokens(peerage.load(trained_run), config)) == 256 + 1


def test_clamped_and_unused_options_accept_huge_values():
    FinetuneConfig(background=("text",), background_tokens=10**30, context=10**30, rows=10**30)
    PRESETS["tiny"].replace(ffn="dense", num_experts=10**30, steps=10**30, eval_every=10**30)


def test_a_huge_size_in_a_stored_config_is_rejected(run_failing_cli, trained_run, tmp_path):
    path = shutil.copytree(trained_run, tmp_path / "run") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_layers": 10**9}))
    assert "--num-layers must be at most 65536" in run_failing_cli("generate", path.parent)


@pytest.mark.parametrize("ffn", ["ngram", "peer", "lora", "pkm", "moe", "dense"])
@pytest.mark.parametrize("share_tables", [False, True])
def test_the_memory_estimate_counts_the_parameters_of_every_block(ffn, share_tables):
    config = PRESETS["tiny"].replace(ffn=ffn, num_layers=5, ffn_blocks=(0, 3, 3), share_tables=share_tables)
    with torch.device("meta"):
        tables, dense_parameters = peerage.split_parameters(build_transformer(config))
    table_bytes, dense_bytes, *_ = estimate_memory(config, vocab_size=0).values()
    assert table_bytes == sum(table.nbytes + 12 * len(table) for table in tables)
    assert dense_bytes == 16 * sum(param.numel() for param in dense_parameters)


@pytest.mark.parametrize("allocate", [bytearray, lambda size: torch.empty(size, dtype=torch.uint8)])
def test_a_failed_allocation_is_reported_in_one_line(run_failing_cli, monkeypatch, allocate):
    monkeypatch.setattr("peerage.cli.train.run_command", lambda **options: allocate(2**62))
    assert run_failing_cli("train").startswith("peerage: error: out of memory")


def test_a_layer_rejects_sizes_too_large_to_factor():
    with pytest.raises(ValueError, match=f"num_experts={2**61 - 1} must be at most {2**48}"):
        peerage.PEER(8, num_experts=2**61 - 1, heads=1)
    with pytest.raises(ValueError, match="product_keys=1000000000 must be at most 256"):
        peerage.PEER(8, product_keys=10**9)


@pytest.mark.parametrize("factor_count", [3, 8, 40])
def test_a_huge_prime_count_is_rejected_with_valid_alternatives(factor_count):
    with pytest.raises(ValueError, match="does not split") as error:
        factorize_evenly(2**61 - 1, factor_count)
    lower_count, upper_count = map(int, str(error.value).split()[-3::2])
    assert lower_count < 2**61 - 1 < upper_count
    for count in lower_count, upper_count:
        assert math.prod(factorize_evenly(count, factor_count)) == count


@pytest.mark.parametrize("factor_count", [2, 3, 4])
def test_a_split_is_the_lexicographically_largest_valid_one(factor_count):
    candidates = itertools.combinations_with_replacement(range(1, 25), factor_count)
    expected = {math.prod(sizes): list(sizes) for sizes in candidates if sizes[-1] <= 4 * sizes[0]}
    for count in (count for count in expected if count <= 6**factor_count):
        assert factorize_evenly(count, factor_count) == expected[count]
