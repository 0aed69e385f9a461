"""Training and decoding from an emulated CUDA graph. `test_gpu.py` has the same checks on a GPU."""

import pytest
import torch
from capture_helpers import (
    DECODING_CASES,
    TRAINING_CASES,
    build_decoder_model,
    check_bitwise_resume,
    create_job,
    record_logits,
)
from cuda_graph_emulation import CaptureError, emulate_cuda_graphs
from torch.testing import assert_close

import peerage
from peerage.models import capture, graphed_decoding
from peerage.models.capture import find_capture_obstacle
from peerage.utils.cuda_graphs import GraphedFunction


@pytest.fixture
def graphs(monkeypatch):
    return emulate_cuda_graphs(monkeypatch)


def test_replay_reads_new_inputs_and_freezes_host_values(graphs):
    scales, total = iter(range(1, 10)), torch.zeros(1)
    function = GraphedFunction(lambda x: total.add_(x * next(scales)), total.device)
    outputs = [function(torch.tensor([10.0**power])) for power in range(5)]
    assert torch.cat(outputs).tolist() == [1, 21, 321, 3321, 33321]
    with pytest.raises(ValueError, match=r"shape \[\], expected \[1\]"):
        function(torch.tensor(1.0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.tolist()[0],
        lambda x: x.new_ones(x[0]),
        lambda x: x[x > 0],
        lambda x: x.bincount(),
        lambda x: x + torch.tensor([1, 2]),
    ],
)
def test_emulated_capture_rejects_what_cuda_rejects(graphs, function):
    graphed, x = GraphedFunction(function, torch.device("cpu")), torch.tensor([1, 2])
    graphed(x), graphed(x)
    with pytest.raises(CaptureError):
        graphed(x)


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_replayed_training_equals_eager_training(graphs, monkeypatch, name):
    graphed = create_job(name, "cpu")
    actual = [graphed.run_step(step) for step in range(1, 7)]
    assert [graph.replay_count for graph in graphs] == [4]
    monkeypatch.setattr("peerage.utils.cuda_graphs.EAGER_CALL_COUNT", 6)
    eager = create_job(name, "cpu")
    assert_close(actual, [eager.run_step(step) for step in range(1, 7)], rtol=0, atol=0)
    assert_close(list(graphed.model.parameters()), list(eager.model.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ngram", "peer"])
def test_device_learning_rates_match_host_learning_rates(graphs, monkeypatch, name):
    graphed = create_job(name, "cpu")
    monkeypatch.setenv("PEERAGE_CUDA_GRAPHS", "0")
    eager = create_job(name, "cpu")
    for step in range(1, 7):
        assert_close(graphed.run_step(step), eager.run_step(step))
    assert len(graphs) == 1


def test_graphed_run_resumes_bitwise(graphs, tmp_path):
    check_bitwise_resume("bf16", "cpu", tmp_path / "checkpoint")
    assert len(graphs) == 2


@pytest.mark.parametrize("prompt_length", [1, 5])
@pytest.mark.parametrize("name", DECODING_CASES)
def test_replayed_decoding_equals_eager_decoding(graphs, monkeypatch, name, prompt_length):
    monkeypatch.setattr(graphed_decoding, "_MIN_CAPACITY", 8)
    model = build_decoder_model(name, "cpu")
    actual = record_logits(model, prompt_length)
    # The cache grows once. Its second graph is reused each time that the window slides.
    assert len(graphs) == 2
    assert graphs[1].replay_count > 8
    monkeypatch.setenv("PEERAGE_CUDA_GRAPHS", "0")
    assert_close(actual, record_logits(model, prompt_length))
    assert len(graphs) == 2


def test_moe_decodes_from_a_graph_only_in_bf16(graphs):
    model = build_decoder_model("moe", "cpu")
    assert "no grouped matmul kernel" in find_capture_obstacle(model)
    with torch.autocast("cpu"):
        assert record_logits(model, 5).isfinite().all()
    assert len(graphs) == 1


def test_obstacles_are_named(monkeypatch):
    pytest.importorskip("triton")
    model = build_decoder_model("peer", "cpu")
    assert "not all on one CUDA device" in find_capture_obstacle(model)
    monkeypatch.setattr(capture, "_supports_graphs", lambda device: True)
    monkeypatch.setattr("peerage.ops.triton.launch.supports_device", lambda device: True)
    assert find_capture_obstacle(model) is None
    with peerage.use_backend("reference"):
        assert "uses the reference backend" in find_capture_obstacle(model)
    with peerage.routing_stats(model):
        assert "has a hook" in find_capture_obstacle(model)
    assert "uses the reference backend" in find_capture_obstacle(model.double())
    model.float().transformer.blocks[1].ffn.activation = type("Custom", (torch.nn.ReLU,), {})()
    assert "blocks.1.ffn.activation has a hook or a custom class" in find_capture_obstacle(model)
    model.transformer.blocks[1].ffn.up.to("meta")
    assert "not all on one CUDA device" in find_capture_obstacle(model)
