"""`torch.compile(fullgraph=True)` under Inductor."""

import copy

import pytest
import torch
from helpers import DIM, LAYERS, collect_gradients, get_output, is_factored, to_dense
from torch import nn
from torch.testing import assert_close

import peerage

pytestmark = pytest.mark.slow


class TwoCallModel(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return get_output(self.layer(x)).exp().mean() + get_output(self.layer(x.cos())).exp().mean()


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def assert_all_close(actual_tensors, expected_tensors):
    # Fused kernels sum in a different order, and a gradient's small entries are sums of much larger terms.
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert_close(
            actual, expected, rtol=0, atol=256 * torch.finfo(expected.dtype).eps * expected.abs().max().item()
        )


@pytest.mark.parametrize("name", LAYERS)
def test_compiled_training_matches_eager(name):
    eager = TwoCallModel(LAYERS[name]())
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True, dynamic=True)

    def compute_loss_and_gradients(model, x):
        model.zero_grad()
        x, parameters = x.clone().requires_grad_(), list(model.parameters())
        autograd_gradients = torch.autograd.grad(model(x), parameters)
        assert all(param.grad is None for param in parameters)

        scaler = torch.amp.GradScaler("cpu")
        for _ in range(2):
            scaler.scale(loss := model(x)).backward()
        scaler.unscale_(peerage.RowAdamW(parameters))
        grad_norm = nn.utils.clip_grad_norm_(parameters, 0.1)
        assert is_factored(model)
        return loss, x.grad, grad_norm, *map(to_dense, autograd_gradients), *collect_gradients(model).values()

    for length in range(3, 15):
        x = torch.randn(2, length, DIM)
        assert_all_close(compute_loss_and_gradients(compiled, x), compute_loss_and_gradients(eager, x))


def test_compiled_masks_and_batch_norm_match_eager():
    eager = LAYERS["peer"](query_norm="batch", table_dtype=torch.bfloat16)
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True)
    inputs = {
        "x": torch.randn(2, 9, DIM),
        "train_mem_mask": torch.rand(1200) < 0.5,
        "mask": torch.randint(2, (2, 9)),
    }
    for layer in eager, compiled:
        layer(**inputs).sin().sum().backward()
        assert is_factored(layer)
    assert_all_close(*([*collect_gradients(layer).values(), *layer.buffers()] for layer in (compiled, eager)))
    with torch.no_grad():
        assert_all_close([compiled.eval()(**inputs)], [eager.eval()(**inputs)])
