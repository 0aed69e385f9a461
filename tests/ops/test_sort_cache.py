import weakref

import pytest
import torch
from helpers import DIM, LAYERS, compute_loss, to_dense

import peerage
from peerage import ops
from peerage.ops import sort_cache


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize(("micro_batch_count", "expected"), [(1, 1), (2, 2)])
def test_step_sorts_once_per_layer_or_with_accumulation_once_per_table(
    backend, monkeypatch, micro_batch_count, expected
):
    module, sorted_row_counts = getattr(ops, backend).rows, []
    sort_pairs = module.sort_pairs
    monkeypatch.setattr(
        module, "sort_pairs", lambda rows, count: sorted_row_counts.append(count) or sort_pairs(rows, count)
    )
    layer = peerage.NgramExperts(DIM, num_experts=500)
    for x in torch.randn(micro_batch_count, 1, 3, DIM):
        layer(x, torch.arange(3)[None]).sum().backward()
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.01)
    peerage.RowAdamW(layer.parameters()).step()
    assert sorted_row_counts == [500] * expected


def test_indices_that_are_overwritten_through_numpy_are_copied_again():
    tables, rows = [peerage.Table(4, 2), peerage.Table(4, 2)], torch.zeros(1, 1, dtype=torch.int64)
    for index, table in enumerate(tables):
        rows.numpy()[:] = index
        table.dot(rows, torch.ones(1, 2)).sum().backward()
        table.weight.grad.norm()
    assert [to_dense(table.weight.grad)[:, 0].tolist() for table in tables] == [[1, 0, 0, 0], [0, 1, 0, 0]]


def test_indices_of_a_direct_op_call_are_not_cached():
    rows, ones = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
    assert ops.row_squares(rows, ones, ones, 2).tolist() == [1, 0]
    assert ops.row_squares(rows.add_(1), ones, ones, 2).tolist() == [0, 1]


def test_indices_from_a_cuda_graph_are_sorted_again_outside_it(monkeypatch):
    table = peerage.Table(2, 1)
    with monkeypatch.context() as patch:
        patch.setattr(sort_cache, "_is_capturing", lambda rows: True)
        table.dot(torch.tensor([[0]]), torch.ones(1, 1)).sum().backward()
    factors = table.weight.grad.factors
    assert factors.compute_squared_norms(2).tolist() == [1, 0]
    factors.rows.fill_(1)  # As a replay would.
    assert factors.compute_squared_norms(2).tolist() == [0, 1]


def test_copied_indices_are_freed_with_the_gradients():
    layer = LAYERS["peer"]()
    compute_loss(layer, torch.randn(3, DIM)).backward()
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.01)
    reference = weakref.ref(layer.up.weight.grad.factors.rows)
    layer.zero_grad()
    assert reference() is None
