"""Shapes, masks, shared tables, routing statistics and input validation of every layer."""

import copy

import pytest
import torch
from helpers import (
    DIM,
    LAYERS,
    LAYERS_WITH_TABLES,
    collect_gradients,
    compute_loss,
    get_output,
    is_factored,
    to_dense,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import peerage
from peerage.layers.factoring import factorize_evenly
from peerage.layers.settings import drop_settings

TOKENWISE_LAYERS = [name for name in LAYERS if name != "attention"]


@pytest.mark.parametrize("batch_shape", [(), (5,), (2, 3, 6), (0,), (2, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_training_step_supports_any_leading_shape(name, batch_shape):
    layer = LAYERS[name](query_norm="batch")
    x = torch.randn(*(batch_shape or [1] * (name == "attention")), DIM, requires_grad=True)
    y = get_output(layer(x))
    assert y.shape == x.shape[:-1] + ((3, 4) if name == "pk" else (DIM,))
    assert not y._is_view()
    y.sum().backward()
    peerage.RowAdamW(layer.parameters()).step()
    assert all(tensor.isfinite().all() for tensor in (x.grad, *layer.state_dict().values()))


@pytest.mark.parametrize("query_norm", ["none", "batch"])
@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["peer", "lora", "pk", "pkm"])
def test_non_finite_token_does_not_affect_other_tokens(name, non_finite_value, query_norm):
    layer, x = LAYERS[name](query_norm=query_norm), torch.randn(30, DIM)
    x[0, 3] = non_finite_value
    y = get_output(layer(x))
    assert not y[0].isfinite().any()
    assert_close(y[1:], get_output(layer(x[1:])))
    assert all(buffer.isfinite().all() for buffer in layer.buffers())


@pytest.mark.parametrize("name", TOKENWISE_LAYERS)
def test_padding_does_not_affect_outputs_statistics_or_gradients(name):
    padded = LAYERS[name](query_norm="none" if name == "chunked" else "batch", dtype=torch.float64)
    unpadded, mask = copy.deepcopy(padded), torch.rand(2, 9) < 0.6
    x = torch.randn(2, 9, DIM, dtype=torch.float64).where(mask[..., None], torch.nan).requires_grad_()
    y, expected = get_output(padded(x, mask=mask)), get_output(unpadded(x[mask].detach()))
    (y.sin().sum() + expected.sin().sum()).backward()
    assert_close(
        (y[mask], collect_gradients(padded), padded.state_dict()),
        (expected, collect_gradients(unpadded), unpadded.state_dict()),
    )
    assert y[~mask].eq(0).all()
    assert x.grad[~mask].eq(0).all()


def test_nan_in_masked_positions_keeps_gradients_finite():
    layer, x = LAYERS["attention"](), torch.randn(1, 4, DIM).index_fill(1, torch.tensor(3), torch.nan)
    layer(x, torch.tensor([[1, 1, 1, 0]])).sum().backward()
    assert all(grad.isfinite().all() for grad in collect_gradients(layer).values())


def test_pk_outputs_support_in_place_modification():
    scores, indices = (layer := LAYERS["pk"]())(torch.randn(DIM))
    indices += 1
    scores.mul_(2).sum().backward()
    assert layer.router.keys.grad.any()


def test_routing_stats_count_a_recomputed_token_once():
    with peerage.routing_stats(layer := LAYERS["chunked"]()) as stats:
        layer(torch.randn(6, DIM)).sum().backward()
    assert stats["peer"].load.sum() == pytest.approx(6 * 3)


def test_batch_norm_running_statistics_match_pytorch_under_checkpointing():
    layer, x = LAYERS["chunked"](query_norm="batch", pre_rmsnorm=False), torch.randn(5, 4, DIM)
    router, reference_norm = layer.peer.router, nn.BatchNorm1d(42)
    layer(x).sum().backward()
    queries = router.query(x.flatten(0, 1))
    reference_norm(queries)
    assert_close(router.query_norm.eval()(queries, None), reference_norm.eval()(queries))


@pytest.mark.parametrize(
    "options", [{}, {"separate_embed_per_head": True}, {"table_dtype": torch.bfloat16}], ids=str
)
def test_frozen_experts_are_bitwise_unchanged(options):
    layer, trainable = LAYERS["peer"](**options), torch.rand(1200) < 0.5
    optimizer, x = peerage.RowAdamW(layer.parameters(), lr=0.1, table_weight_decay=0.1), torch.randn(200, DIM)
    for train_mem_mask in None, trainable:
        initial_weights = [table.weight.clone() for table in (layer.down, layer.up)]
        optimizer.zero_grad()
        layer(x, train_mem_mask).sum().backward()
        optimizer.step()
    for table, initial_weight in zip((layer.down, layer.up), initial_weights, strict=True):
        is_updated = table.weight.ne(initial_weight).any(dim=1).view(-1, 1200)
        assert is_updated[:, trainable].any(dim=1).all()
        assert not is_updated[:, ~trainable].any()


@pytest.mark.parametrize("name", ["peer", "lora", "attention", "pkm"])
def test_shared_tables_get_one_gradient_one_update_and_one_saved_copy(name, tmp_path):
    from safetensors.torch import load_file, load_model, save_model

    def build_shared_model():
        first = LAYERS[name]()
        return nn.Sequential(first, LAYERS[name](share_tables_with=first))

    model, x = build_shared_model(), torch.randn(6, DIM)
    unshared_model = nn.Sequential(*map(copy.deepcopy, model))
    for module in model, unshared_model:
        compute_loss(module, x).backward()
    assert is_factored(model)
    optimizer = peerage.RowAdamW(model.parameters())
    optimizer.step()
    for shared, *separate in zip(
        *(peerage.split_parameters(module)[0] for module in (model, *unshared_model)), strict=True
    ):
        assert optimizer.state[shared]["step"] == 1
        assert_close(shared.grad.materialize(), sum(table.grad.materialize() for table in separate))

    save_model(model, tmp_path / "model")
    assert len(drop_settings(load_file(tmp_path / "model"))) == len(list(model.parameters()))
    load_model(restored := build_shared_model(), tmp_path / "model")
    assert restored(x).equal(model(x))


@pytest.mark.parametrize(
    "modify_keys",
    [
        lambda layer: layer.router.keys.neg_(),
        lambda layer: layer.router.keys.data.neg_(),
        lambda layer: layer.router.keys.data[..., -1].zero_(),
        lambda layer: layer.router.keys.data[0, 3].copy_(layer.router.keys.data[0, 3].flip(0)),
        lambda layer: layer.load_state_dict(LAYERS["peer"]().state_dict(), assign=True),
    ],
    ids=["in_place", "through_data", "one_column", "permuted_row", "assigned"],
)
def test_key_cache_is_invalidated_when_keys_change(modify_keys):
    layer, x = LAYERS["peer"](), torch.randn(3, DIM)
    with torch.no_grad():
        assert layer.router.get_scoring_keys() is layer.router.get_scoring_keys()
        modify_keys(layer)
        reloaded = LAYERS["peer"]()
        reloaded.load_state_dict(layer.state_dict())
        assert layer(x).equal(reloaded(x))
        cached_keys = layer.router.get_scoring_keys()
    assert cached_keys.equal(layer.router.get_scoring_keys())


def test_large_batch_matches_separately_routed_sequences():
    layer, x = LAYERS["peer"](dtype=torch.float64), torch.randn(3, 3000, DIM, dtype=torch.float64)
    mask = torch.rand(3, 3000) < 0.9

    def compute_outputs_and_gradients(outputs):
        return outputs, *map(to_dense, torch.autograd.grad(outputs.sin().sum(), list(layer.parameters())))

    sequence_outputs = torch.stack(
        [layer(sequence, mask=sequence_mask) for sequence, sequence_mask in zip(x, mask, strict=True)]
    )
    assert_close(
        compute_outputs_and_gradients(layer(x, mask=mask)), compute_outputs_and_gradients(sequence_outputs)
    )


def test_router_lr_scale_scales_the_update_but_not_the_initial_scores():
    def measure_score_update(scale):
        torch.manual_seed(0)
        router, x = peerage.Router(DIM, num_experts=64, router_lr_scale=scale), torch.randn(50, DIM)
        initial_scores = router(x).scores
        initial_scores.sum().backward()
        torch.optim.Adam(router.parameters(), 1e-5).step()
        return initial_scores, (router(x).scores - initial_scores).mean()

    (scaled_initial_scores, scaled_update), (unscaled_initial_scores, unscaled_update) = (
        measure_score_update(0.125),
        measure_score_update(1),
    )
    assert_close(scaled_initial_scores, unscaled_initial_scores)
    assert (scaled_update / unscaled_update).item() == pytest.approx(0.125, rel=0.01)


@pytest.mark.parametrize("name", LAYERS_WITH_TABLES)
def test_dropout_applies_only_in_training_mode(name):
    layer, x = LAYERS[name](dropout=0.5), torch.randn(6, DIM)
    assert not layer(x).equal(layer(x))
    assert layer.eval()(x).equal(layer(x))


def test_routing_stats_match_their_definition():
    model, x, mask = (
        nn.ModuleDict({"ffn": LAYERS["peer"](pre_rmsnorm=False)}),
        torch.randn(9, DIM),
        torch.arange(9) < 6,
    )
    with peerage.routing_stats(model) as stats:
        model.ffn(x, mask=mask)
    experts, _, gates = model.ffn.router(x[:6])
    probabilities = (
        torch.stack([gates[experts == expert].sum() for expert in experts.unique()]).detach()
        / gates.sum().item()
    )
    assert stats["ffn"].usage == len(probabilities) / 1200
    assert stats["ffn"].unevenness == pytest.approx(
        (probabilities * (1200 * probabilities).log()).sum().item()
    )
    assert stats["ffn"].load.sum() == pytest.approx(6 * 3)


@given(count=st.integers(1, 10**7), factor_count=st.integers(1, 4))
def test_expert_count_is_factored_or_error_suggests_valid_counts(count, factor_count):
    try:
        counts = [count] * bool(factorize_evenly(count, factor_count))
    except ValueError as error:
        counts = [int(word) for word in str(error).split()[-3::2]]
    assert counts[0] <= count <= counts[-1]
    for valid_count in counts:
        sizes = factorize_evenly(valid_count, factor_count)
        assert (len(sizes), torch.tensor(sizes).prod()) == (factor_count, valid_count)
        assert max(sizes) <= 4 * min(sizes)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda: peerage.PEER(8, num_experts=25, num_experts_per_head=26),
            "num_experts_per_head=26 exceeds num_experts=25",
        ),
        (lambda: peerage.PKM(8, num_values=25, topk=26), "topk=26 exceeds num_values=25"),
        (lambda: peerage.PEER(8, num_experts=101), "nearest counts that do are 100 and 102"),
        (lambda: peerage.PEER(8, num_experts=1e6), "num_experts=1000000.0 must be an integer"),
        (lambda: peerage.PEER(8, heads=0), "heads=0 must be at least 1"),
        (
            lambda: peerage.PEER(8, product_key_topk=3),
            "exceeds the 9 candidates that product_key_topk=3 allows",
        ),
        (lambda: peerage.PEER(8, query_norm="layer"), "query_norm='layer' must be"),
        (lambda: peerage.PEER(8, activation=nn.GELU()), "activation must be a module class"),
        (lambda: peerage.PEER(8, table_dtype=torch.int8), "dtype must be .* not torch.int8"),
        (lambda: peerage.PK(8, num_experts_per_head=4), "num_experts_per_head"),
        (
            lambda: LAYERS["peer"](share_tables_with=LAYERS["peer"](num_experts=64)),
            r"share_tables_with\.down has \(num_rows, width, dtype, device\)=\(64, 10",
        ),
        (lambda: LAYERS["peer"](share_tables_with=LAYERS["pkm"]()), "must be a PEER, not PKM"),
        (lambda: LAYERS["peer"]()(torch.ones(DIM), torch.ones(7)), r"train_mem_mask has shape \[7\]"),
    ],
)
def test_invalid_argument_is_named_in_error(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (torch.ones(2, DIM + 1), None, "last dimension must be dim=10"),
        (torch.ones(2, DIM).double(), None, "x has dtype torch.float64, but the layer has torch.float32"),
        (torch.ones(2, DIM).long(), None, "x has dtype torch.int64"),
        (torch.ones(2, DIM, device="meta"), None, "x is on device meta, but the layer is on cpu"),
        (torch.ones(2, DIM), torch.ones(3), r"mask has shape \[3\], expected \[2\]"),
        (torch.ones(2, DIM), torch.tensor([0, -torch.inf]), "mask must contain booleans, or 0 and 1"),
    ],
)
@pytest.mark.parametrize("name", LAYERS)
def test_invalid_input_is_named_in_error(name, x, mask, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        LAYERS[name]()(x, mask=mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_parameter_storage_stays_resizable_for_fsdp(dtype):
    layer, x = LAYERS["peer"](dtype=dtype), torch.randn(2, DIM, dtype=dtype)
    with torch.no_grad():
        layer(x)
    layer(x).sum().backward()
    peerage.RowAdamW(layer.parameters()).step()
    assert all(param.untyped_storage().resizable() for param in layer.parameters())


def test_layer_supports_vmap_and_fake_tensors():
    layer, x = LAYERS["peer"](), torch.randn(2, 3, DIM)
    assert_close(torch.vmap(layer)(x), layer(x))
    with torch._subclasses.FakeTensorMode():
        assert LAYERS["peer"]()(torch.randn(3, DIM)).shape == (3, DIM)


def test_query_hook_receives_a_large_batch_unchunked():
    router, batch_sizes = peerage.Router(DIM, heads=1, num_experts=16, num_experts_per_head=2), []
    router.query.register_forward_hook(lambda module, inputs, queries: batch_sizes.append(len(queries)))
    router(torch.randn(9000, DIM))
    assert batch_sizes == [9000]
