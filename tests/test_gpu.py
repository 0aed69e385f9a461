"""End-to-end GPU tests. If a GPU is available, `tests/ops` also runs the Triton kernels on it."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from capture_helpers import (
    DECODING_CASES,
    TRAINING_CASES,
    build_decoder_model,
    check_bitwise_resume,
    create_job,
    record_logits,
)
from helpers import (
    DIM,
    LAYERS,
    LAYERS_WITH_TABLES,
    assert_as_accurate,
    collect_gradients,
    compute_loss,
    get_output,
    is_factored,
)
from torch.testing import assert_close

import peerage
from peerage.cli import main
from peerage.models import graphed_decoding
from peerage.models.capture import find_capture_obstacle
from peerage.models.grouped_linear import apply_grouped_linear, has_grouped_kernel
from peerage.models.head import OutputHead
from peerage.models.sampling import Sampler
from peerage.runs.metrics import read_metrics

pytestmark = pytest.mark.slow

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@contextmanager
def forbid_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_training_step(layer, optimizer, x):
    optimizer.zero_grad()
    compute_loss(layer, x, mask=x[..., 0] > -1).backward()
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    optimizer.step()


@pytest.mark.parametrize("name", LAYERS)
def test_triton_training_step_matches_cpu_backend(name):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected, x = LAYERS[name](), torch.randn(1, 5, DIM)
    actual = copy.deepcopy(expected).to(device)
    run_training_step(expected, peerage.RowAdamW(expected.parameters()), x)
    with peerage.use_backend("triton"):
        run_training_step(actual, peerage.RowAdamW(actual.parameters()), x.to(device))
    assert is_factored(actual)
    assert_close(
        (collect_gradients(actual), actual.state_dict()),
        (collect_gradients(expected), expected.state_dict()),
        check_device=False,
    )


@requires_gpu
@pytest.mark.parametrize("name", LAYERS)
def test_training_step_does_not_synchronize_with_the_host(name):
    layer = LAYERS[name](device="cuda", dtype=torch.bfloat16, query_norm="batch")
    optimizer, x = peerage.RowAdamW(layer.parameters()), torch.randn(2, 9, DIM, device="cuda").bfloat16()
    run_training_step(layer, optimizer, x)
    with forbid_host_sync():
        run_training_step(layer, optimizer, x)
    assert is_factored(layer)


@requires_gpu
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_decoding_replays_from_a_cuda_graph(name):
    layer, x = LAYERS[name](device="cuda").eval(), torch.randn(1, 1, DIM, device="cuda")
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = get_output(layer(x))
    x.normal_()
    graph.replay()
    assert_close(y, get_output(layer(x)))


@requires_gpu
def test_compiled_layer_has_factored_gradients_on_the_gpu():
    eager, x = LAYERS["peer"](device="cuda"), torch.randn(2, 9, DIM, device="cuda")
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True)
    for layer in eager, compiled:
        compute_loss(layer, x).backward()
    assert is_factored(compiled)
    assert_close(collect_gradients(compiled), collect_gradients(eager))


@requires_gpu
def test_train_and_generate_default_to_the_gpu(tmp_path, capsys):
    assert main(["train", "--preset", "tiny", "--table-dtype", "bfloat16", "--out", str(tmp_path)]) == 0
    assert "on cuda with a CUDA graph" in capsys.readouterr().out
    metrics = read_metrics(tmp_path / "metrics.jsonl")
    assert metrics[-1]["val_loss"] < 0.75 * metrics[0]["loss"]
    assert main(["generate", str(tmp_path), "--prompt", "def "]) == 0


@requires_gpu
@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in TRAINING_CASES), ("ngram", True)])
def test_graphed_training_matches_eager_training(monkeypatch, name, compile):
    if name == "moe" and not has_grouped_kernel(torch.empty(1, 8, 8, device="cuda"), torch.bfloat16):
        pytest.skip("needs a GPU with a grouped matmul kernel")
    graphed = create_job(name, "cuda", compile=compile)
    assert "with a CUDA graph" in graphed.describe()
    actual = [graphed.run_step(step) for step in range(1, 5)]
    with forbid_host_sync():
        actual += [graphed.run_step(step) for step in range(5, 9)]
    monkeypatch.setenv("PEERAGE_CUDA_GRAPHS", "0")
    eager = create_job(name, "cuda")
    # A device learning rate is rounded to fp32, which can change how a 16-bit value is rounded.
    tolerance = torch.finfo(torch.bfloat16).eps
    assert_close(actual, [eager.run_step(step) for step in range(1, 9)], rtol=tolerance, atol=0)


@requires_gpu
@pytest.mark.parametrize("name", ["ngram", "bf16"])
def test_graphed_run_resumes_bitwise_on_the_gpu(name, tmp_path):
    check_bitwise_resume(name, "cuda", tmp_path / "checkpoint")


@requires_gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", DECODING_CASES)
def test_graphed_decoding_matches_eager_decoding(monkeypatch, name, autocast):
    monkeypatch.setattr(graphed_decoding, "_MIN_CAPACITY", 8)
    model = build_decoder_model(name, "cuda")
    assert find_capture_obstacle(model) is None
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        actual = record_logits(model, 5)
        monkeypatch.setenv("PEERAGE_CUDA_GRAPHS", "0")
        baseline = record_logits(model, 5)
    exact = record_logits(model.cpu().double(), 5)
    assert_as_accurate(*(logits[:, :, 2:] for logits in (actual, exact, baseline)))  # Token 1 may be -inf.


@requires_gpu
def test_training_is_captured_while_a_decoding_graph_exists():
    stream = build_decoder_model("ngram", "cuda").stream_tokens(torch.tensor([[2]], device="cuda"), Sampler())
    tokens = [next(stream) for _ in range(5)]
    job = create_job("dense", "cuda")
    assert all(job.run_step(step).isfinite().all() for step in range(1, 5))
    assert next(stream).shape == tokens[0].shape


@requires_gpu
def test_grouped_linear_matches_fp64_without_host_synchronization():
    x, weights = torch.randn(37, 24, device="cuda"), torch.randn(5, 40, 24, device="cuda")
    if not has_grouped_kernel(weights, torch.bfloat16):
        pytest.skip("needs a GPU with a grouped matmul kernel")
    group_ends = torch.tensor([0, 3, 3, 20, 37], dtype=torch.int32, device="cuda")

    def compute_results(device, dtype):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in (x, weights)]
        y = apply_grouped_linear(*inputs, group_ends.to(device))
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    with forbid_host_sync():
        actual = compute_results("cuda", torch.bfloat16)
    exact, baseline = compute_results("cpu", torch.float64), compute_results("cpu", torch.bfloat16)
    for results in zip(actual, exact, baseline, strict=True):
        assert_as_accurate(*results)


@requires_gpu
def test_loss_needs_less_memory_than_the_fp32_logits():
    token_count, vocab_size = 32_768, 32_768
    head = OutputHead(64, vocab_size, 1, bias=False, device="cuda")
    x, targets = torch.randn(token_count, 64, device="cuda"), torch.randint(vocab_size, (token_count,)).cuda()
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        loss = head(x, targets)
    loss.backward()
    assert torch.cuda.max_memory_allocated() - initial_bytes < 2 * token_count * vocab_size
    with torch.no_grad():
        chunks = zip(x.split(1024), targets.split(1024), strict=True)
        expected = sum(F.cross_entropy(head(chunk), ids, reduction="sum") for chunk, ids in chunks)
    assert_close(loss, expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


@requires_gpu
@pytest.mark.parametrize(
    ("name", "compile"), [*((name, False) for name in LAYERS_WITH_TABLES), ("peer", True)]
)
def test_offloaded_training_step_matches_cpu_backend(name, compile):
    expected, x = LAYERS[name](), torch.randn(2, 9, DIM)
    actual = peerage.offload_tables(copy.deepcopy(expected)).cuda()
    if compile:
        actual.compile()
    run_training_step(expected, peerage.RowAdamW(expected.parameters()), x)
    run_training_step(actual, peerage.RowAdamW(actual.parameters()), x.cuda())
    assert is_factored(actual)
    assert all(table.is_cpu for table in peerage.split_parameters(actual)[0])
    assert_close(collect_gradients(actual), collect_gradients(expected), check_device=False)
    assert_close(actual.state_dict(), expected.state_dict(), check_device=False)


@requires_gpu
def test_commands_with_offloaded_tables_allocate_less_gpu_memory_than_a_table(cli, prose_path, tmp_path):
    num_experts, model_size = 2**21, 64
    flags = [
        "--preset",
        "tiny",
        "--data",
        prose_path,
        "--num-experts",
        num_experts,
        "--model-size",
        model_size,
    ]
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    output = cli("train", *flags, "--steps", 40, "--offload-tables", "--out", tmp_path)
    assert "on cuda without a CUDA graph (the tables are offloaded)" in output
    cli("generate", tmp_path, "--offload-tables")
    cli("eval", tmp_path, "--offload-tables")
    assert torch.cuda.max_memory_allocated() - initial_bytes < 4 * num_experts * model_size
    metrics = read_metrics(tmp_path / "metrics.jsonl")
    assert metrics[-1]["val_loss"] < 0.75 * metrics[0]["loss"]
