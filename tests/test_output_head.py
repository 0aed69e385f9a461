"""The chunked cross-entropy of `LanguageModel(tokens, targets=...)`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import LargestAllocation, assert_as_accurate
from torch.testing import assert_close

import peerage
from peerage.models import head as head_module
from peerage.models.head import OutputHead


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(head_module, "_CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(head_module, "_MIN_CHUNK_SIZE", 16)


def compute_results(head, x, targets, *, chunked, autocast=False):
    x = x.detach().requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        if chunked:
            loss = head(x, targets)
        else:
            loss = F.cross_entropy(head(x).flatten(0, 1), targets.flatten(), reduction="sum")
    return loss, *torch.autograd.grad(loss / 7, [x, *head.parameters()])


@pytest.mark.parametrize("shape", [(3, 19), (1, 1), (0, 5)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("gain", [1, 1000])  # With 1000, the probability of most targets underflows.
def test_loss_and_gradients_match_cross_entropy(shape, bias, gain):
    head = OutputHead(10, 129, gain, bias=bias, dtype=torch.float64)
    x, targets = torch.randn(*shape, 10, dtype=torch.float64), torch.randint(129, shape)
    expected = compute_results(head, x, targets, chunked=False)
    assert_close(compute_results(head, x, targets, chunked=True), expected)
    with torch.no_grad():
        assert_close(head(x, targets.int()), expected[0])


@pytest.mark.parametrize("is_confident", [False, True])
def test_autocast_gradients_are_as_accurate_as_those_of_fp32_logits(is_confident):
    head, targets = OutputHead(50, 129, 1, bias=True), torch.randint(129, (3, 19))
    x = 20 * head.weight.detach()[targets] if is_confident else torch.randn(3, 19, 50)
    exact = compute_results(copy.deepcopy(head).double(), x.double(), targets, chunked=False)
    actual = compute_results(head, x, targets, chunked=True, autocast=True)
    baseline = compute_results(head, x, targets, chunked=False, autocast=True)
    for results in zip(actual[1:], baseline[1:], exact[1:], strict=True):
        assert_as_accurate(*results)
    # Each token's loss has the absolute error of rounding one probability.
    assert abs(actual[0] - baseline[0]) <= targets.numel() * torch.finfo(torch.bfloat16).eps / 2


def build_model():
    transformer = peerage.Transformer(4, num_heads=1, num_layers=1, attn_size=4, ffn="dense")
    return peerage.LanguageModel(transformer, vocab_size=200, max_len=8)


def test_model_loss_allocates_only_one_chunk_of_logits():
    model, tokens = build_model(), torch.randint(200, (16, 9))
    with LargestAllocation() as allocation:
        loss = model(tokens[:, :-1], targets=tokens[:, 1:])
        loss.backward()
    assert allocation.elements == 16 * 200
    assert_close(loss, F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="sum"))


@pytest.mark.parametrize(
    ("targets", "message"),
    [([[1, 200]], "200 is out of range"), ([[1], [2]], "targets has shape"), ([[1.0, 2.0]], "targets must")],
)
def test_invalid_targets_are_named_in_error(targets, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        build_model()(torch.tensor([[1, 2]]), targets=torch.tensor(targets))
