import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYERS, OPS, assert_as_accurate, compute_loss, record_backend_calls
from torch.utils.flop_counter import FlopCounterMode

import peerage
from peerage import ops
from peerage.ops import matmul


def create_leaf_tensor(*shape):
    return torch.randn(shape, requires_grad=True)


ROWS = torch.tensor([[0, 3, -1], [3, 2, 1]])
ARGUMENT_FACTORIES = {
    "product_topk": lambda: (create_leaf_tensor(5, 2, 2, 3), create_leaf_tensor(1, 9, 3), [4, 5], 3, 3),
    "hash_ngrams": lambda: (ROWS, [1, 2], [3, 4], [5, 6], 7),
    "gather_dot": lambda: (create_leaf_tensor(4, 5), ROWS, create_leaf_tensor(2, 5), None),
    "gather_sum": lambda: (create_leaf_tensor(4, 5), ROWS, create_leaf_tensor(2, 3), None),
    "row_sum": lambda: (ROWS, create_leaf_tensor(2, 3), create_leaf_tensor(2, 5), 4),
    "row_squares": lambda: (ROWS, torch.randn(2, 3), torch.randn(2, 5), 4),
    "row_update": lambda: (
        torch.randn(4, 5),
        torch.zeros(4, 2),
        ROWS,
        torch.randn(2, 3),
        torch.randn(2, 5),
        0.1,
        0.9,
        1e-8,
        0.0,
        0,
        None,
    ),
    "cpu_linear": lambda: (create_leaf_tensor(4, 5), create_leaf_tensor(3, 5), create_leaf_tensor(3)),
}


@pytest.mark.parametrize("name", ARGUMENT_FACTORIES)
@pytest.mark.slow
def test_op_passes_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.peerage, name).default, ARGUMENT_FACTORIES[name]())
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [name for name in ARGUMENT_FACTORIES if name.startswith(("gather", "row"))])
@pytest.mark.parametrize("index", [4, -2, 2**40])
def test_out_of_range_row_index_raises(name, index):
    args = [ROWS.where(ROWS != 2, index) if arg is ROWS else arg for arg in ARGUMENT_FACTORIES[name]()]
    with pytest.raises(IndexError, match=f"row index {index} is out of range for a table of 4 rows"):
        getattr(ops, name)(*args)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert would end the CUDA context")
@pytest.mark.parametrize("name", [name for name in ARGUMENT_FACTORIES if name.startswith(("gather", "row"))])
@pytest.mark.parametrize("index", [4, -2, 2**40])
def test_triton_kernels_never_access_an_out_of_range_row(monkeypatch, name, index):
    pytest.importorskip("triton")
    # As on a GPU, only the kernels check the indices. The interpreter ignores their assertions.
    monkeypatch.setattr("peerage.ops.registry._check_row_bounds", lambda *args: None)

    def run_op(index):
        torch.manual_seed(0)
        args = [ROWS.where(ROWS != 2, index) if arg is ROWS else arg for arg in ARGUMENT_FACTORIES[name]()]
        with peerage.use_backend("triton"):
            return getattr(ops, name)(*args), args[0] if name == "row_update" else None

    torch.testing.assert_close(run_op(index), run_op(-1), rtol=0, atol=0)


def test_hash_ngrams_matches_integer_arithmetic(backend):
    windows, heads = torch.randint(-1, 2**31, (3, 2, 70)), [(3, 5, 2**31 - 2), (1, 2**31 - 2, 1), (2, 7, 9)]
    windows[0, 0, 0] = 2**62  # Its product wraps around.

    def hash_window(window, order, value, multiplier):
        for token_id in window[:order]:
            value = (((value + token_id + 1) * multiplier + 2**63) % 2**64 - 2**63) % (2**31 - 1)
            value ^= value >> 15
        return value % 1000

    expected = [[hash_window(window, *head) for head in heads] for window in windows.flatten(1).T.tolist()]
    actual = ops.hash_ngrams(windows, *map(list, zip(*heads, strict=True)), 1000)
    assert actual.flatten(0, 1).tolist() == expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            (create_leaf_tensor(4, 5), ROWS, create_leaf_tensor(2, 6)),
            r"vectors has shape \[2, 6\], expected \[2, 5\]",
        ),
        (
            (create_leaf_tensor(4, 5), ROWS.int(), create_leaf_tensor(2, 5)),
            "rows must have dtype torch.int64",
        ),
        (
            (create_leaf_tensor(4, 5), ROWS, torch.ones(2, 5, dtype=torch.int64)),
            "vectors must have a floating-point dtype",
        ),
        ((create_leaf_tensor(4, 5), ROWS, torch.ones(2, 5, device="meta")), "vectors is on device meta"),
    ],
)
def test_error_names_the_invalid_argument(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.gather_dot(*args, None)


def run_training_step(dtype):
    layer = LAYERS["peer"](table_dtype=dtype, dtype=torch.promote_types(dtype, torch.float32))
    with record_backend_calls() as calls:
        compute_loss(layer, torch.randn(2, 10, dtype=layer.router.keys.dtype)).backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        peerage.RowAdamW(layer.parameters()).step()
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_selected_backend_runs_every_op(backend, dtype):
    assert run_training_step(dtype) == {(backend, op) for op in OPS}


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float32, "cpu"), (torch.bfloat16, "cpu"), (torch.float64, "reference")],
    ids=str,
)
def test_default_backend_depends_on_the_dtype(dtype, expected):
    assert run_training_step(dtype) == {(expected, op) for op in OPS}


@pytest.mark.parametrize("bits", [8, 4])
def test_selected_backend_reads_quantized_tables(backend, bits):
    layer = peerage.quantize(LAYERS["peer"](), bits)
    with record_backend_calls() as calls:
        layer(torch.randn(2, 10))
    assert calls == {(backend, op) for op in ("product_topk", "gather_dot", "gather_sum")}


def compute_row_gradients(rows, coefs, vectors, *args):
    return coefs[:, :, None] @ vectors[:, None]


# Each op expressed as PyTorch matmuls, which `FlopCounterMode` counts with its own formulas.
MATMUL_FORMS = {
    "product_topk": lambda queries, keys, sizes, *args: [
        query @ sub_keys.T for query, sub_keys in zip(queries.unbind(2), keys[0].split(sizes), strict=True)
    ],
    "gather_dot": lambda table, rows, vectors, tag: table[rows] @ vectors[:, :, None],
    "gather_sum": lambda table, rows, coefs, tag: coefs[:, None] @ table[rows],
    "row_sum": compute_row_gradients,
    "row_squares": compute_row_gradients,
    "row_update": lambda table, moments, *args: compute_row_gradients(*args),
    "cpu_linear": F.linear,
}


@pytest.mark.parametrize("name", MATMUL_FORMS)
def test_flop_count_equals_that_of_the_matmul_form(name):
    counts = []
    for function in getattr(torch.ops.peerage, name), MATMUL_FORMS[name]:
        with FlopCounterMode(display=False) as counter:
            function(*ARGUMENT_FACTORIES[name]())
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_every_registered_op_is_tested():
    assert set(torch.ops.peerage) == set(ARGUMENT_FACTORIES)


def test_unknown_backend_raises():
    with pytest.raises(ValueError, match="unknown backend 'gpu'"), peerage.use_backend("gpu"):
        pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weight_shape", [(300, 129), (129, 300)], ids=str)
@pytest.mark.parametrize("length", [1, 70])
def test_cpu_linear_matches_fp64(monkeypatch, dtype, weight_shape, length):
    monkeypatch.setattr(matmul, "_MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(matmul, "_MMAP_THRESHOLD_BYTES", 100_000)
    monkeypatch.setattr(matmul, "_SLOW_DTYPES", [dtype])
    inputs = [
        torch.randn(shape).to(dtype)
        for shape in [
            (2, length, weight_shape[1]),
            weight_shape,
            weight_shape[:1],
            (2, length, weight_shape[0]),
        ]
    ]

    def compute_output_and_gradients(linear, dtype):
        *leaves, output_grad = (tensor.detach().to(dtype).requires_grad_() for tensor in inputs)
        out = linear(*leaves)
        return out, *torch.autograd.grad(out, leaves, output_grad)

    for actual, exact, baseline in zip(
        compute_output_and_gradients(ops.linear, dtype),
        compute_output_and_gradients(F.linear, torch.float64),
        compute_output_and_gradients(F.linear, dtype),
        strict=True,
    ):
        assert_as_accurate(actual, exact, baseline)


def test_kernel_results_are_bitwise_equal_for_any_thread_count():
    queries, keys, vectors = torch.randn(99, 2, 2, 40), torch.randn(2, 80, 40), torch.randn(99, 70)
    initial_table = torch.randn(1600, 70).bfloat16()

    def run_kernels(thread_count):
        torch.set_num_threads(thread_count)
        table = initial_table.clone()
        scores, experts = (output.flatten(1) for output in ops.product_topk(queries, keys, [40, 40], 8, 8))
        ops.row_update(table, torch.zeros(1600, 2), experts, scores, vectors, 0.1, 0.9, 1e-8, 0.0, 0, None)
        assert torch.get_num_threads() == thread_count
        return (
            table,
            ops.gather_dot(table, experts, vectors, None),
            ops.gather_sum(table, experts, scores, None),
        )

    original_thread_count = torch.get_num_threads()
    try:
        torch.testing.assert_close(run_kernels(1), run_kernels(5), rtol=0, atol=0)
    finally:
        torch.set_num_threads(original_thread_count)


def test_layer_is_thread_safe():
    layer, batches = LAYERS["peer"](), torch.randn(8, 400, 10)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(layer, batches)), [layer(x) for x in batches])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_forked_data_loader_workers_do_not_hang():
    program = """
import multiprocessing, torch, peerage
multiprocessing.set_start_method("fork")
layer, x = peerage.PEER(32, num_experts=1024).requires_grad_(False), torch.randn(500, 32)
expected = layer(x)
loader = torch.utils.data.DataLoader([x], None, num_workers=1, collate_fn=layer)
torch.testing.assert_close(list(loader), [expected])
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=200, check=False).returncode == 0
