"""The fused decoding fast path."""

import copy

import pytest
import torch
from helpers import DIM, LAYERS, assert_as_accurate
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import peerage
from peerage.ops.fused import run_fused


def decode_fused(layer, x):
    return layer._decode_fused(x)


OPTION_STRATEGIES = {
    "heads": st.integers(1, 4),
    "num_experts": st.sampled_from([16, 35, 1200]),
    "num_experts_per_head": st.integers(2, 9),
    "dim_key": st.integers(1, 40),
    "product_key_topk": st.sampled_from([None, 3]),
    "activation": st.sampled_from([nn.GELU, peerage.Tilt]),
    "table_dtype": st.sampled_from([None, torch.bfloat16]),
    **dict.fromkeys(["separate_embed_per_head", "pre_rmsnorm", "non_competing_scores"], st.booleans()),
    **dict.fromkeys(["share_keys", "normalize_keys"], st.booleans()),
}


@given(
    dim=st.integers(20, 70),
    batch_shape=st.sampled_from([(), (1, 1), (2,), (3, 5)]),
    options=st.fixed_dictionaries(OPTION_STRATEGIES),
)
def test_fused_output_matches_fp64(dim, batch_shape, options):
    torch.manual_seed(dim)
    layer = peerage.PEER(dim, **options | {"dim_key": options["dim_key"] + 3})
    if layer.norm is not None:
        nn.init.normal_(layer.norm.weight)
    x = torch.randn(*batch_shape, 2 * dim)[..., ::2]
    with torch.no_grad():
        decoded = decode_fused(layer, x)
    assert_as_accurate(decoded, copy.deepcopy(layer).double()(x.double()), layer(x))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("length", [1, 3])
def test_no_grad_output_matches_grad_enabled_output(name, length):
    layer, x = LAYERS[name](), torch.randn(2, length, DIM)
    router = next(module for module in layer.modules() if isinstance(module, peerage.Router))
    with torch.no_grad():
        actual, route = layer(x), run_fused(x, router._get_fused_weights(x))
    assert_close(actual, layer(x))
    assert_close(route, tuple(router(x)))


@pytest.mark.parametrize("token_count", [1, 5])
def test_fused_and_unfused_paths_select_the_same_experts_in_bf16(token_count):
    layer, x = LAYERS["peer"](dtype=torch.bfloat16), torch.randn(token_count, DIM).bfloat16()
    selected_rows = []
    layer.down.prefetch = lambda weight, rows: selected_rows.append(rows)
    with torch.inference_mode():
        decoded = decode_fused(layer, x)
    expected = layer(x)
    assert selected_rows[0].equal(selected_rows[1])
    assert_close(decoded, expected, rtol=0, atol=4 * torch.finfo(x.dtype).eps * expected.abs().max().item())


@pytest.mark.parametrize("bits", [8, 4])
def test_fused_path_supports_quantized_tables(bits):
    layer, x = peerage.quantize(LAYERS["peer"](), bits), torch.randn(2, DIM)
    with torch.no_grad():
        decoded = decode_fused(layer, x)
    assert_close(decoded, layer(x))


@pytest.mark.parametrize("non_competing_scores", [False, True])
@pytest.mark.parametrize("scale", [0, 1e-15, torch.nan, torch.inf])
def test_zero_tiny_and_non_finite_tokens_match_the_unfused_path(scale, non_competing_scores):
    layer, x = LAYERS["peer"](non_competing_scores=non_competing_scores), torch.randn(2, DIM)
    x[0] *= scale
    with torch.no_grad():
        decoded = decode_fused(layer, x)
    assert_close(decoded, layer(x), equal_nan=True)


class Negation(nn.Module):
    def forward(self, weight):
        return -weight


MODIFICATIONS = {
    "hook": lambda layer: layer.down.register_forward_hook(lambda module, inputs, output: -output),
    "pre-hook": lambda layer: layer.router.query.register_forward_pre_hook(lambda module, x: -x[0]),
    "wrapper": lambda layer: setattr(layer.norm, "forward", torch.neg),
    "activation": lambda layer: setattr(layer, "activation", nn.GELU("tanh")),
    "function": lambda layer: (delattr(layer, "activation"), setattr(layer, "activation", torch.relu)),
    "norm": lambda layer: setattr(layer, "norm", nn.LayerNorm(DIM)),
    "query": lambda layer: setattr(layer.router, "query", nn.Linear(DIM, 42)),
    "dropout": lambda layer: setattr(layer.dropout, "p", 1.0),
    "parametrization": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.up, "weight", Negation()
    ),
    "fp16 table": lambda layer: layer.up.half(),
    "strided table": lambda layer: setattr(layer.up, "weight", nn.Parameter(torch.randn(DIM, 1200).T)),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modified_layer_falls_back_to_the_unfused_path(modification):
    layer, x = LAYERS["peer"](), torch.randn(2, DIM)
    MODIFICATIONS[modification](layer)
    with torch.no_grad():
        assert decode_fused(layer, x) is None
        actual = layer(x)
    assert_close(actual, layer(x))


@torch.no_grad()
def test_modes_and_hooks_disable_the_fused_path():
    layer, x = LAYERS["peer"](), torch.randn(2, DIM)
    register_global_hook = nn.modules.module.register_module_forward_hook
    for create_context in (
        lambda: FlopCounterMode(display=False),
        lambda: torch.autocast("cpu"),
        lambda: peerage.use_backend("reference"),
        lambda: peerage.routing_stats(layer),
        lambda: register_global_hook(lambda *_: None),
    ):
        with create_context():
            assert decode_fused(layer, x) is None
        assert decode_fused(layer, x) is not None


def test_reentrant_checkpointing_output_is_bitwise_equal():
    layer, x = LAYERS["peer"](), torch.randn(5, DIM, requires_grad=True)
    assert checkpoint(layer, x, use_reentrant=True).equal(layer(x))


@torch.no_grad()
def test_undersized_table_raises_index_error():
    layer = LAYERS["peer"]()
    layer.down.weight = nn.Parameter(torch.randn(1, DIM))
    with pytest.raises(IndexError, match="out of range for a table of 1 rows"):
        layer(torch.randn(DIM))
