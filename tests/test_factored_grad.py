import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    DIM,
    LAYERS,
    LargestAllocation,
    collect_gradients,
    compute_loss,
    enable_dense_gradients,
    is_factored,
    to_dense,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import peerage


@pytest.fixture
def factored_and_dense_layers():
    """Return a layer with factored gradients and a copy with dense ones, after the same backward pass."""
    layer, x = LAYERS["peer"](), torch.randn(9, DIM)
    layers = layer, enable_dense_gradients(copy.deepcopy(layer))
    for module in layers:
        compute_loss(module, x).backward()
    return layers


def assign_data(target, source):
    target.data = source
    return target


FACTORED_OPERATIONS = {
    "clip": lambda layer: torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.01),
    "clip foreach": lambda layer: torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.01, foreach=True),
    "norm": lambda layer: layer.up.weight.grad.norm(),
    "norm of data": lambda layer: layer.up.weight.grad.data.norm(2),
    "scale": lambda layer: to_dense(layer.up.weight.grad.mul_(3).div_(7)),
    "scale through data": lambda layer: to_dense(layer.up.weight.grad.data.mul_(3)),
    "assign data": lambda layer: setattr(layer.up.weight.grad, "data", layer.up.weight.grad.data / 2),
    "foreach_div": lambda layer: (
        torch._foreach_div_([param.grad for param in layer.parameters()], 3) and None
    ),
    "densify then zero": lambda layer: (layer.up.weight.grad.abs().max(), layer.zero_grad(set_to_none=False)),
    "zeros_like": lambda layer: torch.zeros_like(layer.up.weight.grad).add_(1),
    "zero": lambda layer: layer.zero_grad(set_to_none=False),
    "accumulate": lambda layer: compute_loss(layer, torch.ones(2, 3, DIM).cumsum(1)).backward(),
    "checkpoint": lambda layer: checkpoint(
        compute_loss, layer, torch.eye(DIM), use_reentrant=False
    ).backward(),
    "reentrant checkpoint": lambda layer: checkpoint(
        compute_loss, layer, torch.eye(DIM).requires_grad_(), use_reentrant=True
    ).backward(),
    "autograd.grad": lambda layer: to_dense(
        torch.autograd.grad(compute_loss(layer, torch.eye(DIM)), layer.up.weight)[0]
    ),
}
DENSIFYING_OPERATIONS = {
    "max norm": lambda layer: torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.01, norm_type="inf"),
    "clip values": lambda layer: torch.nn.utils.clip_grad_value_(layer.parameters(), 0.01),
    "write to a view": lambda layer: layer.up.weight.grad[:600].zero_(),
    "weight penalty": lambda layer: (
        compute_loss(layer, torch.eye(DIM)) + layer.up.weight.square().sum()
    ).backward(),
    "assign dense data": lambda layer: setattr(layer.up.weight.grad, "data", torch.ones(1200, DIM)),
    "retain a view": lambda layer: (
        layer.up.weight.grad.view(-1),
        layer.zero_grad(False),
        compute_loss(layer, torch.eye(DIM)).backward(),
    ),
    "share_memory": lambda layer: layer.share_memory().up.weight.grad.is_shared(),
    "assign to data": lambda layer: assign_data(torch.zeros(1), layer.up.weight.grad).mul_(2),
    "assign to a parameter's data": lambda layer: assign_data(layer.up.weight, layer.up.weight.grad),
    "storage is_shared": lambda layer: (
        layer.up.weight.grad.mul_(torch.ones(DIM)).untyped_storage().is_shared()
    ),
    "set_": lambda layer: torch.zeros(1).set_(layer.up.weight.grad).mul_(2),
    "from_dlpack": lambda layer: torch.from_dlpack(layer.up.weight.grad).mul_(2),
    "asarray": lambda layer: np.asarray(layer.up.weight.grad),
    "numpy": lambda layer: layer.up.weight.grad.numpy(),
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer.up.weight.grad)),
    "cast": lambda layer: layer.double().up.weight.grad + 0,
}


@pytest.mark.parametrize("operation", [*FACTORED_OPERATIONS, *DENSIFYING_OPERATIONS])
def test_factored_gradient_matches_dense_gradient(factored_and_dense_layers, operation):
    actual, expected = map(
        (FACTORED_OPERATIONS | DENSIFYING_OPERATIONS)[operation], factored_and_dense_layers
    )
    assert_close(actual, expected)
    assert_close(*map(collect_gradients, factored_and_dense_layers))
    assert is_factored(factored_and_dense_layers[0]) == (operation in FACTORED_OPERATIONS)


def wrap_storage(storage):
    return torch.empty(0).set_(storage).view(-1, DIM)


RAW_STORAGE_READS = {
    "storage": lambda grad: wrap_storage(grad.untyped_storage()) + 0,
    "storage clone": lambda grad: wrap_storage(grad.untyped_storage().clone()),
    "storage copy": lambda grad: wrap_storage(
        torch.UntypedStorage(grad.nbytes).copy_(grad.untyped_storage())
    ),
    "storage bytes": lambda grad: wrap_storage(torch.UntypedStorage(grad.untyped_storage().tolist())),
    "shared storage": lambda grad: wrap_storage(grad.untyped_storage().share_memory_()),
    "pickled storage": lambda grad: wrap_storage(copy.deepcopy(grad.untyped_storage())),
    "to_dlpack": lambda grad: torch.from_dlpack(torch.utils.dlpack.to_dlpack(grad)),
    "unbound numpy": lambda grad: torch.from_numpy(torch.Tensor.numpy(grad)),
    "unbound share_memory_": torch.Tensor.share_memory_,
    "as_subclass": lambda grad: grad.as_subclass(torch.Tensor),
    "Tensor": torch.Tensor,
    "tensor": torch.asarray,
    "Parameter": torch.nn.Parameter,
    "Variable": torch.autograd.Variable,
}


@pytest.mark.parametrize("read_storage", RAW_STORAGE_READS.values(), ids=RAW_STORAGE_READS)
def test_raw_storage_access_returns_correct_values_or_raises(factored_and_dense_layers, read_storage):
    grad, expected = (layer.up.weight.grad for layer in factored_and_dense_layers)
    try:
        values = read_storage(grad) + 0
    except RuntimeError:
        values = to_dense(grad)
    assert_close(values, expected)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adafactor, {}),
    ],
)
def test_pytorch_optimizers_match_their_dense_gradient_results(
    factored_and_dense_layers, optimizer_class, options
):
    for layer in factored_and_dense_layers:
        optimizer = optimizer_class(layer.parameters(), lr=0.01, **options)
        for x in torch.eye(DIM).split(4):
            optimizer.step()
            optimizer.zero_grad()
            compute_loss(layer, x).backward()
    assert_close(*(layer.state_dict() for layer in factored_and_dense_layers))


def test_tensor_hooks_can_retain_or_replace_the_gradient(factored_and_dense_layers):
    hook_grads = []
    for layer in factored_and_dense_layers:
        layer.zero_grad()
        layer.up.weight.register_hook(hook_grads.append)
        layer.down.weight.register_hook(lambda grad: 2 * grad)
        for _ in range(2):
            compute_loss(layer, torch.eye(DIM)).backward()
    assert_close([to_dense(grad) for grad in hook_grads[:2]], hook_grads[2:])
    assert_close(*map(collect_gradients, factored_and_dense_layers))
    assert is_factored(factored_and_dense_layers[0])


def test_modifying_the_input_after_backward_leaves_gradient_unchanged():
    table, x = peerage.Table(5, 3), torch.ones(1, 3)
    table.dot(torch.tensor([[2]]), x).sum().backward()
    x.zero_()
    assert table.weight.grad.sum() == 3


def test_long_accumulation_densifies_and_sums_in_fp32():
    table, rows = peerage.Table(8, 4, dtype=torch.bfloat16), torch.tensor([[1]])
    for _ in range(300):
        table.dot(rows, torch.ones(1, 4, dtype=torch.bfloat16)).sum().backward()
    assert not is_factored(table)
    assert table.weight.grad[1].tolist() == [300] * 4


@pytest.mark.parametrize("table_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_step_allocates_no_dense_gradient_and_no_gathered_rows(table_dtype):
    layer = peerage.PEER(64, num_experts=4096, dim_key=8, table_dtype=table_dtype)
    optimizer, x = peerage.RowAdamW(layer.parameters()), torch.randn(20, 64)
    with LargestAllocation() as allocation:
        for _ in range(2):
            layer(x, torch.rand(4096) < 0.5).sum().backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
        optimizer.step()
    assert is_factored(layer)
    assert 0 < allocation.elements < min(20 * 8 * 16 * 64, 4096 * 64) / 8
