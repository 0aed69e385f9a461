"""Every layer against a reference implementation of its formula, computed over all experts in fp64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import DIM, LAYERS, collect_gradients, score_all_experts
from torch import nn
from torch.testing import assert_close

import peerage


def normalize_input(layer, x):
    return x if layer.norm is None else x / x.square().mean(-1, keepdim=True).sqrt() * layer.norm.weight


def compute_all_scores(router, x):
    queries, keys = x.flatten(0, -2) @ router.query.weight.T * router.lr_scale, router.keys * router.lr_scale
    if router.query_norm is not None:
        norm = router.query_norm
        queries = F.batch_norm(queries / router.lr_scale, None, None, norm.weight, norm.bias, training=True)
    if router.normalize_keys:
        centered = torch.cat(
            [key_set - key_set.mean(1, keepdim=True) for key_set in keys.split(router.sizes, 1)], 1
        )
        keys = centered / centered.norm(dim=2, keepdim=True)
    queries = queries.view(len(queries), router.heads, len(router.sizes), -1)
    return score_all_experts(queries, keys, router.sizes).unflatten(0, x.shape[:-1])


def compute_all_gates(router, x):
    """Return the gates, `[..., heads, num_experts]`, which are 0 outside each head's top-k."""
    scores = compute_all_scores(router, x)
    scores = scores.where(scores >= scores.topk(router.k).values[..., -1:], -torch.inf)
    return scores.relu() if router.non_competing_scores else scores.softmax(-1)


def compute_peer_reference(layer, x):
    layer = getattr(layer, "peer", layer)
    x = normalize_input(layer, x)
    gates = compute_all_gates(layer.router, x)
    gates = gates.sum(-2) if layer.up.num_rows == layer.num_experts else gates.flatten(-2)
    return (gates * layer.activation(x @ layer.down.weight.T)) @ layer.up.weight


def compute_lora_reference(layer, x):
    x = normalize_input(layer, x)
    gates = compute_all_gates(layer.router, x).sum(-2)
    hidden = F.gelu(x @ layer.proj_in.weight.T + (gates * (x @ layer.a_in.weight.T)) @ layer.b_in.weight)
    return hidden @ layer.proj_out.weight.T + (gates * (hidden @ layer.a_out.weight.T)) @ layer.b_out.weight


def compute_pkm_reference(layer, x):
    y = compute_all_gates(layer.router, x).sum(-2) @ layer.values.weight
    return (y * F.silu(x @ layer.proj_gate.weight.T)) @ layer.proj_out.weight.T


def compute_attention_reference(layer, x, mask=None):
    gates = compute_all_gates(layer.router, x)
    keys, values = (
        torch.einsum("bthn,hnd->bthd", gates, table.weight.unflatten(0, (layer.heads, -1)))
        for table in (layer.keys, layer.values)
    )
    queries = (x @ layer.proj_query.weight.T).view_as(keys)
    weights = torch.einsum("bihd,bjhd->bhij", queries, keys).div(DIM**0.5).exp()
    weights = weights.tril() if layer.causal else weights
    weights = weights if mask is None else weights * mask[:, None, None]
    attention_output = torch.einsum("bhij,bjhd->bihd", F.normalize(weights, p=1, dim=3), values)
    return attention_output.flatten(2) @ layer.proj_out.weight.T


def assert_matches_reference(layer, compute_reference, **inputs):
    layer = layer.double()
    for param in layer.parameters():
        param.data += 0.1 * torch.randn_like(param)
    reference_layer, x = copy.deepcopy(layer), torch.randn(2, 7, DIM, dtype=torch.float64)
    results = []
    for module, forward in (
        (layer, layer),
        (reference_layer, lambda x, **inputs: compute_reference(reference_layer, x, **inputs)),
    ):
        leaf = x.clone().requires_grad_()
        y = forward(leaf, **inputs)
        y.sin().sum().backward()
        results.append((y, leaf.grad, collect_gradients(module)))
    assert_close(*results)


ROUTER_OPTIONS = [
    {},
    {"share_keys": False, "normalize_keys": False},
    {"non_competing_scores": True, "router_lr_scale": 1},
]
REFERENCES = {
    "peer": compute_peer_reference,
    "chunked": compute_peer_reference,
    "lora": compute_lora_reference,
    "pkm": compute_pkm_reference,
    "attention": compute_attention_reference,
}


@pytest.mark.parametrize("options", ROUTER_OPTIONS, ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_outputs_and_gradients_match_reference(name, options):
    assert_matches_reference(LAYERS[name](**options), REFERENCES[name])


@pytest.mark.parametrize(
    "options",
    [
        {"query_norm": "batch"},
        {"query_norm": "batch", "normalize_keys": False},
        {"separate_embed_per_head": True},
        {"activation": nn.PReLU, "pre_rmsnorm": False},
        {"num_experts": 12, "num_experts_per_head": 11},
    ],
    ids=str,
)
def test_peer_options_match_reference(options):
    assert_matches_reference(LAYERS["peer"](**options), compute_peer_reference)


MASK = torch.tensor([[0, 0, 1, 1, 0, 1, 1], [0, 0, 0, 0, 0, 0, 0]])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "mask", [None, MASK, MASK.bool(), MASK.double()], ids=["none", "int", "bool", "float"]
)
def test_attention_combines_causal_and_padding_masks(causal, mask):
    assert_matches_reference(LAYERS["attention"](causal=causal), compute_attention_reference, mask=mask)


@pytest.mark.parametrize(
    "options", [{"product_keys": 1}, {"product_keys": 3}, {"heads": 1}, {"heads": 5, "dim_key": 2}], ids=str
)
def test_attention_supports_any_product_keys_and_heads(options):
    assert_matches_reference(LAYERS["attention"](**options), compute_attention_reference)


@pytest.mark.parametrize("mask", [None, MASK], ids=["none", "padded"])
def test_cached_attention_matches_full_forward(mask):
    layer, cache, x = LAYERS["attention"](), peerage.KVCache(), torch.randn(2, 7, DIM)
    chunk_outputs = [
        layer(x[:, start:stop], None if mask is None else mask[:, start:stop], cache=cache)
        for start, stop in [(0, 3), (3, 4), (4, 7)]
    ]
    assert_close(torch.cat(chunk_outputs, dim=1), layer(x, mask))


@pytest.mark.parametrize("product_keys", [1, 2, 3, 5])
def test_pk_is_exact_for_any_number_of_product_keys(product_keys):
    layer, x = (
        peerage.PK(DIM, heads=2, num_keys=6, product_keys=product_keys, final_topk=5),
        torch.randn(3, 4, DIM),
    )
    expected = compute_all_scores(layer.router, x).topk(5)
    assert layer.max_index == 6**product_keys
    assert_close(layer(x), tuple(expected))
    assert_close(layer(x, softmax_scores=True)[0], expected.values.softmax(-1))


def test_pk_does_not_materialize_all_key_combinations():
    scores, indices = peerage.PK(DIM, num_keys=32, product_keys=11, final_topk=32)(torch.randn(DIM))
    assert scores.shape == indices.shape == (8, 32)
    assert indices.max() > 2**50
