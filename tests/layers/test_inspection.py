"""`record_routes` and `scale_experts`."""

import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DIM, LAYERS, LAYERS_WITH_TABLES, LargestAllocation, collect_gradients, compute_loss
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint

import peerage
from peerage.tables import get_named_tables

TOKEN_IDS = torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(7) >= torch.tensor([[0], [3]])
TOKEN_ROUTED_LAYERS = {
    "ngram": lambda: peerage.NgramExperts(DIM, num_experts=1200),
    "ngram_embedding": lambda: peerage.NgramExperts(DIM, num_experts=1200, activation=None),
    "token_peer": lambda: LAYERS["peer"](query_source="both", vocab_size=50),
}
GATED_LAYERS = {
    **{name: LAYERS[name] for name in LAYERS_WITH_TABLES},
    "separate_peer": lambda: LAYERS["peer"](separate_embed_per_head=True),
    **TOKEN_ROUTED_LAYERS,
}
# The tables whose rows a gate multiplies.
GATED_TABLES = "up", "b_in", "b_out", "keys", "values"


@pytest.fixture
def x():
    return torch.randn(2, 7, DIM)


def build_layer(name):
    layer = GATED_LAYERS[name]()
    for table in peerage.split_parameters(layer)[0]:
        nn.init.normal_(table, std=0.5)
    return layer


def get_inputs(name, mask):
    return {"mask": mask} | ({"token_ids": TOKEN_IDS} if name in TOKEN_ROUTED_LAYERS else {})


def record_first_call(layer, *args, **kwargs):
    with peerage.record_routes(layer) as routes:
        layer(*args, **kwargs)
    return next(iter(routes.values()))[0]


@torch.no_grad()
def copy_with_scaled_rows(module, rows, scale):
    duplicate = copy.deepcopy(module)
    for name, table in get_named_tables(duplicate).items():
        if name.split(".")[-2] in GATED_TABLES:
            table.weight[rows] *= scale
    return duplicate


@pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])
@pytest.mark.parametrize("name", GATED_LAYERS)
@torch.no_grad()
def test_scaling_experts_equals_scaling_their_rows(name, mask, x):
    layer, inputs = build_layer(name), get_inputs(name, mask)
    original = layer(x, **inputs)
    experts = record_first_call(layer, x, **inputs).experts[0, 1:3]
    for scale in 0, -2.5:
        with peerage.scale_experts(layer, experts, scale):
            actual = layer(x, **inputs)
        assert_close(actual, copy_with_scaled_rows(layer, experts.unique(), scale)(x, **inputs))
        assert not torch.allclose(actual, original)
    assert layer(x, **inputs).equal(original)


@pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])
@pytest.mark.parametrize("name", ["peer", "separate_peer", *TOKEN_ROUTED_LAYERS])
def test_record_reconstructs_the_output(name, mask, x):
    layer, inputs = build_layer(name), get_inputs(name, mask)
    record = record_first_call(layer, x, **inputs)
    reconstructed = torch.einsum("blk,blkd->bld", record.weights, layer.up.weight[record.experts])
    assert_close(reconstructed, layer(x, **inputs))
    assert (record.experts >= 0).all(dim=-1).equal(torch.ones_like(MASK) if mask is None else mask)
    assert not record.weights.requires_grad
    if name == "ngram_embedding":
        assert record.activations is None
    else:
        normalized = x if layer.norm is None else layer.norm(x)
        hidden = torch.einsum("bld,blkd->blk", normalized, layer.down.weight[record.experts])
        assert_close(record.activations, layer.activation(hidden) * (record.experts >= 0))


@pytest.mark.parametrize("name", ["pk", "pkm", "attention"])
def test_layers_without_activations_record_their_route(name, x):
    layer = LAYERS[name]()
    record, route = record_first_call(layer, x, mask=MASK), layer.router(x, MASK)
    assert_close((record.experts, record.gates, record.weights), (route.experts, route.gates, route.gates))
    assert record.activations is None


def test_layers_with_shared_tables_are_recorded_and_scaled_separately(x):
    first = build_layer("lora")
    model = nn.Sequential(first, LAYERS["lora"](share_tables_with=first))
    with peerage.record_routes(model) as routes:
        model(x)
    for layer, layer_input, (record,) in zip(model, (x, first(x)), routes.values(), strict=True):
        normalized, experts = layer.norm(layer_input), record.experts
        coefficients = record.gates * torch.einsum("bld,blkd->blk", normalized, layer.a_in.weight[experts])
        update = torch.einsum("blk,blkd->bld", coefficients, layer.b_in.weight[experts])
        hidden = F.gelu(layer.proj_in(normalized) + update)
        assert_close(record.activations, torch.einsum("bld,blkd->blk", hidden, layer.a_out.weight[experts]))

    is_ablated = torch.arange(1200) % 2 == 0
    expected = copy_with_scaled_rows(model[1], is_ablated, 0)(first(x))
    with peerage.scale_experts(model, {"1": is_ablated}):
        assert_close(model(x), expected)


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_quantized_experts_are_recorded_and_ablated(bits, x):
    layer = build_layer("peer")
    expected = peerage.quantize(copy_with_scaled_rows(layer, slice(600), 0), bits)(x)
    peerage.quantize(layer, bits)
    with peerage.scale_experts(layer, range(600)):
        assert_close(layer(x), expected)
        record = record_first_call(layer, x)
    assert_close(layer.up.sum(record.experts, record.weights), expected)


@pytest.mark.parametrize("ffn", ["peer", "ngram"])
@torch.no_grad()
def test_generate_is_recorded_and_scaled(ffn):
    transformer = peerage.Transformer(16, num_heads=2, num_layers=2, attn_size=8, ffn=ffn, num_experts=1024)
    model = peerage.LanguageModel(transformer, vocab_size=50, max_len=16).eval()
    nn.init.normal_(transformer.blocks[1].ffn.up.weight)
    with peerage.scale_experts(model, range(512), -3), peerage.record_routes(model) as routes:
        tokens = model.generate(TOKEN_IDS, 5, temperature=0)
        full_record = record_first_call(model, tokens[:, :-1])
    assert tokens.equal(copy_with_scaled_rows(model, slice(512), -3).generate(TOKEN_IDS, 5, temperature=0))
    assert not tokens.equal(model.generate(TOKEN_IDS, 5, temperature=0))
    step_records = routes["transformer.blocks.1.ffn"][:-1]
    assert [record.experts.shape[1] for record in step_records] == [7, 1, 1, 1, 1]
    assert_close(torch.cat([record.weights for record in step_records], dim=1), full_record.weights)


@torch.no_grad()
def test_decoding_fast_path_is_restored_after_an_error(x):
    layer = LAYERS["peer"]()
    for context in peerage.record_routes(layer), peerage.scale_experts(layer, 3):
        with pytest.raises(ValueError, match="last dimension"), context:
            layer(x[..., :-1])
        assert layer._decode_fused(x) is not None


def test_nested_scales_multiply_and_are_recorded(x):
    layer = build_layer("peer")
    original = record_first_call(layer, x)
    with (
        peerage.record_routes(layer) as routes,
        peerage.scale_experts(layer, range(800), 2),
        peerage.scale_experts(layer, range(400, 1200), 4),
    ):
        layer(x)
    assert_close(routes[""][0].gates, original.gates * torch.tensor([2, 8, 4])[original.experts // 400])
    assert_close(routes[""][0].activations, original.activations)


def test_checkpointed_chunks_are_recorded_once_and_have_scaled_gradients(x):
    layer = build_layer("chunked")
    reference = copy_with_scaled_rows(layer, slice(600), 3)
    compute_loss(reference, x).backward()
    expected = collect_gradients(reference)
    expected["peer.up.weight"][:600] *= 3
    with peerage.scale_experts(layer, range(600), 3), peerage.record_routes(layer) as routes:
        compute_loss(layer, x).backward()
        late_loss = compute_loss(layer, x)
    assert_close(collect_gradients(layer), expected, rtol=1e-4, atol=1e-4)
    assert [record.experts.shape[1] for record in routes["peer"]] == [4, 3, 4, 3]
    with pytest.raises(CheckpointError):
        late_loss.backward()


def test_scaling_rejects_reentrant_checkpointing_but_not_inference(x):
    layer = build_layer("peer")
    with peerage.scale_experts(layer, range(600), 3):
        expected = layer(x)
        for create_context in torch.no_grad, torch.inference_mode:
            with create_context():
                assert_close(layer(x), expected)
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            checkpoint(layer, x.requires_grad_(), use_reentrant=True)


def test_concurrent_calls_keep_their_own_activations(x):
    layer, barrier = build_layer("peer"), threading.Barrier(2, timeout=60)
    expected = {length: record_first_call(layer, x[:, :length]).weights for length in (3, 5)}

    def wait_for_other_thread(module, inputs):
        barrier.wait()

    layer.activation.register_forward_pre_hook(wait_for_other_thread)
    with peerage.record_routes(layer) as routes:
        thread = threading.Thread(target=layer, args=(x[:, :3],))
        thread.start()
        layer(x[:, :5])
        thread.join()
    assert_close({record.experts.shape[1]: record.weights for record in routes[""]}, expected)


@pytest.mark.slow
@torch.no_grad()
def test_previously_compiled_layer_is_recorded_and_scaled(x):
    layer, graph_calls = build_layer("peer"), []

    def count_graph_calls(graph, example_inputs):
        return lambda *inputs: (graph_calls.append(graph), graph(*inputs))[1]

    compiled = torch.compile(layer, backend=count_graph_calls, fullgraph=True)
    original, expected = compiled(x), copy_with_scaled_rows(layer, slice(600), 0)(x)
    with peerage.scale_experts(compiled, range(600)):
        assert_close(compiled(x), expected)
    assert_close(record_first_call(compiled, x).weights, record_first_call(layer, x).weights)
    with peerage.routing_stats(layer) as stats:
        compiled(x)
    assert stats[""].load.sum() == pytest.approx(2 * 7 * layer.heads)
    assert compiled(x).equal(original)
    assert graph_calls == [graph_calls[0]] * 2


def test_no_allocation_grows_with_the_number_of_experts():
    router = peerage.NgramRouter(num_experts=2**30)
    experts = router(TOKEN_IDS).experts
    with LargestAllocation() as allocation, peerage.scale_experts(router, experts[0]):
        record = record_first_call(router, TOKEN_IDS)
    assert (record.gates == 0).equal(torch.isin(experts, experts[0]))
    assert allocation.elements == experts.numel()


def test_equivalent_forms_of_experts_give_the_same_output(x):
    layer = build_layer("peer")
    expert = record_first_call(layer, x).experts[0, 0, 0]
    index, expected = int(expert), copy_with_scaled_rows(layer, expert, 0)(x)
    forms = index, expert, [index, index], {index}, iter([index]), np.array([index], np.int32), {"": [expert]}
    for experts in forms:
        with peerage.scale_experts(layer, experts):
            assert_close(layer(x), expected)
    original = layer(x)
    with peerage.scale_experts(layer, []):
        assert layer(x).equal(original)


@pytest.mark.parametrize(
    ("experts", "scale", "error", "message"),
    [
        ([3], 0, ValueError, "2 routed layers, so experts must be a dict whose keys are among '0', '1'"),
        ({"0": [3], "2": [3]}, 0, ValueError, "no routed layer '2', only '0', '1'"),
        ({"0": [1200]}, 0, IndexError, "expert 1200 of layer '0' must be from 0 to 1199"),
        ({"0": [-1]}, 0, IndexError, "expert -1"),
        ({"0": [1.5]}, 0, TypeError, "must be integers"),
        ({"0": [True, False]}, 0, ValueError, r"shape \[2\], expected \[1200\]"),
        ({"0": [3]}, float("nan"), ValueError, "scale=nan"),
        ({"1": [3]}, 0, ValueError, "is a PK"),
    ],
)
@torch.no_grad()
def test_invalid_arguments_raise_and_leave_no_hook(experts, scale, error, message, x):
    model = nn.Sequential(LAYERS["peer"](), LAYERS["pk"]())
    with pytest.raises(error, match=message), peerage.scale_experts(model, experts, scale):
        pass
    assert model[0]._decode_fused(x) is not None


def test_model_without_a_router_raises():
    for context in peerage.record_routes(nn.Identity()), peerage.scale_experts(nn.Identity(), [0]):
        with pytest.raises(ValueError, match="contains no peerage router"), context:
            pass
