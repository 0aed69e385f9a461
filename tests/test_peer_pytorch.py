"""Conversion from `peer-pytorch`, and regression tests for defects of that library."""

import copy

import PEER_pytorch
import pytest
import torch
from helpers import DIM, LAYERS, assert_as_accurate, get_output
from torch import nn

import peerage
from peerage import from_peer_pytorch

EXPERT_ARGUMENTS = {"num_experts": 400, "heads": 3, "num_experts_per_head": 5}
SOFTMAX_ARGUMENTS = {**EXPERT_ARGUMENTS, "non_competing_scores": False}
CONVERSION_CASES = [
    ("PEER", EXPERT_ARGUMENTS),
    ("PEER", {**SOFTMAX_ARGUMENTS, "pre_rmsnorm": True, "dim_key": 3, "activation": nn.PReLU}),
    ("PEER", {**SOFTMAX_ARGUMENTS, "product_key_topk": 3, "separate_embed_per_head": True}),
    ("PEER", {**SOFTMAX_ARGUMENTS, "num_experts_per_head": 1}),
    ("PEERLora", EXPERT_ARGUMENTS),
    ("PEERLora", {**SOFTMAX_ARGUMENTS, "expansion_factor": 2.3, "pre_rmsnorm": True, "product_key_topk": 7}),
    ("PK", {"num_keys": 20}),
    (
        "PK",
        {
            "num_keys": 9,
            "product_keys": 3,
            "heads": 2,
            "final_topk": 6,
            "product_key_topk": 2,
            "num_experts_per_head": 3,
        },
    ),
    ("PK", {"num_keys": 9, "product_keys": 1, "final_topk": 1}),
    ("PKAttention", {"num_key_values": 400, "dim_key": 3, "pre_rmsnorm": True}),
    ("PKAttention", {"num_key_values": 400, "causal": False, "product_keys": 1, "key_value_pk_topk": 1}),
]


def build_source_layer(class_name, arguments):
    source = getattr(PEER_pytorch, class_name)(DIM, **arguments)
    for param in source.parameters():
        param.data += 0.1 * torch.randn_like(param)
    return source


def run_forward_backward(module, x):
    x = x.to(next(module.parameters()).dtype).detach().requires_grad_()
    module.zero_grad()
    y = get_output(module(x))
    y.backward(torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view_as(y))
    return y, x.grad


def convert_gradients(source, arguments):
    """Return the gradients of `source` in peerage's layout, by converting them as if they were weights."""
    state_dict = {name: param.grad - int("gamma" in name) for name, param in source.named_parameters()}
    return from_peer_pytorch(state_dict, DIM, **arguments).state_dict()


def assert_matches_source(source, converted, arguments):
    x, source_fp64 = torch.randn(2, 11, DIM), copy.deepcopy(source).double()
    for tensors in zip(
        *(run_forward_backward(layer, x) for layer in (converted, source_fp64, source)), strict=True
    ):
        assert_as_accurate(*tensors)
    exact_gradients, baseline_gradients = (
        convert_gradients(source_fp64, arguments),
        convert_gradients(source, arguments),
    )
    for name, param in converted.named_parameters():
        assert_as_accurate(param.grad, exact_gradients[name], baseline_gradients[name])


@pytest.mark.parametrize("from_state_dict", [False, True], ids=["module", "state_dict"])
@pytest.mark.parametrize(("class_name", "arguments"), CONVERSION_CASES, ids=str)
def test_outputs_and_gradients_match(class_name, arguments, from_state_dict):
    source = build_source_layer(class_name, arguments)
    converted = (
        from_peer_pytorch(source.state_dict(), dim=DIM, **arguments)
        if from_state_dict
        else from_peer_pytorch(source)
    )
    assert type(converted) is getattr(peerage, class_name)
    assert_matches_source(source, converted, arguments)
    if class_name == "PK":
        x = torch.randn(2, 11, DIM)
        torch.testing.assert_close(converted(x, softmax_scores=True), source(x, softmax_scores=True))


@pytest.mark.parametrize("class_name", ["PEER", "PEERLora"])
def test_converted_chunked_layer_matches_the_source(class_name):
    source = PEER_pytorch.ChunkedPEER(build_source_layer(class_name, SOFTMAX_ARGUMENTS), 4)
    for converted in (
        from_peer_pytorch(source),
        from_peer_pytorch(source.state_dict(), seq_chunk_size=4, **SOFTMAX_ARGUMENTS),
    ):
        assert converted.seq_chunk_size == 4
        assert_matches_source(source, converted, SOFTMAX_ARGUMENTS)


def test_tied_tables_stay_tied():
    source = build_source_layer("PEER", SOFTMAX_ARGUMENTS)
    source.weight_up_embed.weight = source.weight_down_embed.weight
    converted, x = from_peer_pytorch(source), torch.randn(2, 11, DIM)
    assert converted.up is converted.down
    torch.testing.assert_close(
        run_forward_backward(converted, x), run_forward_backward(source, x), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(
        converted.up.weight.grad + 0, source.weight_up_embed.weight.grad, rtol=1e-4, atol=1e-4
    )


def test_conversion_shares_table_storage_and_preserves_module_state():
    source = build_source_layer("PEER", {**EXPERT_ARGUMENTS, "dropout": 0.25}).bfloat16().eval()
    source.keys.requires_grad_(False)
    converted = from_peer_pytorch(source)
    assert converted.up.weight.data_ptr() == source.weight_up_embed.weight.data_ptr()
    assert converted.down.weight.data_ptr() == source.weight_down_embed.weight.data_ptr()
    assert [name for name, param in converted.named_parameters() if not param.requires_grad] == [
        "router.keys"
    ]
    assert {param.dtype for param in converted.parameters()} == {torch.bfloat16}
    assert (converted.training, converted.dropout.p) == (False, 0.25)
    assert len(peerage.split_parameters(converted)[0]) == 2


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (
            lambda source: from_peer_pytorch(source.state_dict(), num_experts=400),
            "pass the arguments that the layer was built with",
        ),
        (
            lambda source: from_peer_pytorch(source.state_dict(), **EXPERT_ARGUMENTS, share_keys=True),
            "unexpected arguments for peer-pytorch's PEER: share_keys",
        ),
        (
            lambda source: from_peer_pytorch(nn.Sequential(source).state_dict()),
            "not the state dict of a single",
        ),
        (lambda source: from_peer_pytorch(nn.Sequential(nn.ReLU())), "Sequential is not peer-pytorch's"),
        (
            lambda source: from_peer_pytorch(source, heads=3),
            "pass constructor arguments only with a state dict",
        ),
        (
            lambda source: LAYERS["peer"]().load_state_dict(source.state_dict(), strict=False),
            "from_peer_pytorch",
        ),
    ],
)
def test_invalid_conversion_is_named_in_error(convert, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        convert(build_source_layer("PEER", EXPERT_ARGUMENTS))


@pytest.mark.parametrize("non_competing_scores", [False, True])
def test_num_experts_per_head_applies_to_both_gate_types(non_competing_scores):
    layer = peerage.PEER(DIM, num_experts=10_000, heads=1, non_competing_scores=non_competing_scores)
    layer(torch.randn(DIM)).sum().backward()
    assert layer.up.weight.grad.ne(0).any(dim=1).sum() == 16


def test_initial_output_is_small():
    assert peerage.PEER(128, num_experts=10_000)(torch.randn(100, 128)).std() < 0.05


def test_odd_dim_large_k_and_non_square_expert_count_are_supported():
    assert peerage.PEER(7, num_experts=30, num_experts_per_head=20)(torch.randn(7)).isfinite().sum() == 7


def test_softmax_over_one_expert_is_rejected():
    with pytest.raises(ValueError, match="non_competing_scores"):
        peerage.PEER(DIM, num_experts_per_head=1)


def test_lora_k_equals_the_number_of_applied_updates():
    assert LAYERS["lora"]().lora_k == 12
    assert from_peer_pytorch(PEER_pytorch.PEERLora(DIM, num_experts=16)).lora_k == 4


@pytest.mark.parametrize("name", LAYERS)
def test_zero_token_has_finite_output_and_gradients_in_fp16(name):
    layer, x = (
        LAYERS[name](dtype=torch.float16),
        torch.zeros(1, 2, DIM, dtype=torch.float16, requires_grad=True),
    )
    y = get_output(layer(x))
    y.sum().backward()
    assert all(
        tensor.isfinite().all() for tensor in (y, x.grad, *(param.grad for param in layer.parameters()))
    )


def test_whole_model_converts_and_keeps_shared_tables():
    first, second = (
        PEER_pytorch.PEER(8, num_experts=36, num_experts_per_head=4, heads=2, pre_rmsnorm=True)
        for _ in range(2)
    )
    second.weight_up_embed = first.weight_up_embed
    source = torch.nn.Sequential(
        first, torch.nn.Linear(8, 8), torch.nn.Sequential(PEER_pytorch.ChunkedPEER(second)), first
    )
    model, x = peerage.from_peer_pytorch(source), torch.randn(2, 5, 8)
    torch.testing.assert_close(model(x), source(x), rtol=1e-4, atol=1e-4)
    assert isinstance(model[0], peerage.PEER)
    assert (model[3], model[2][0].peer.up) == (model[0], model[0].up)
    assert source[0] is first
