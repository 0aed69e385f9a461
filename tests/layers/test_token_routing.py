"""The layers that select experts by token IDs: `NgramExperts`, and `PEER` with a token query."""

import copy
import hashlib

import pytest
import torch
from helpers import collect_gradients, is_factored, record_backend_calls
from torch.testing import assert_close

import peerage
from peerage import NgramExperts, NgramRouter

DIM, VOCAB_SIZE, EOS = 10, 23, 22
PEER_OPTIONS = {"num_experts": 900, "heads": 2, "num_experts_per_head": 3, "vocab_size": VOCAB_SIZE}
FFN_OPTIONS = {
    "ngram": ("ngram", {"num_experts": 997, "orders": (1, 2, 4)}),
    "ngram embedding": ("ngram", {"num_experts": 997, "activation": None}),
    "peer on tokens": ("peer", PEER_OPTIONS | {"query_source": "tokens"}),
    "peer on both": ("peer", PEER_OPTIONS | {"query_source": "both", "query_order": 3}),
}


def randomize_weights(module):
    for param in module.parameters():
        torch.nn.init.normal_(param, std=0.3)
    return module


@pytest.fixture(params=FFN_OPTIONS)
def layer(request):
    ffn, options = FFN_OPTIONS[request.param]
    return randomize_weights((NgramExperts if ffn == "ngram" else peerage.PEER)(DIM, **options))


def draw_inputs(length=9):
    return torch.randn(3, length, DIM), torch.randint(VOCAB_SIZE, (3, length))


def hash_ngram(ids, position, order, seed, head, num_experts):
    """The documented hash, in Python's unbounded integers."""
    prime, digest = 2**31 - 1, hashlib.sha256(f"{seed} {head}".encode()).digest()
    value, multiplier = (int.from_bytes(digest[start : start + 8]) % (prime - 1) + 1 for start in (0, 8))
    has_ended = False
    for index in range(position, position - order, -1):
        has_ended = has_ended or index < 0 or ids[index] < 0
        value = (value + (0 if has_ended else ids[index] + 1)) * multiplier % prime
        value ^= value >> 15
    return value % num_experts


@pytest.mark.parametrize("seed", range(8))
def test_router_matches_the_hash_in_unbounded_integers(seed):
    torch.manual_seed(seed)
    orders, num_experts = torch.randint(1, 7, (4,)).tolist(), int(torch.randint(1, 2**31, ()))
    ids = torch.randint(2**31, (20,)).masked_fill(torch.rand(20) < 0.2, -100)
    expected = [
        [
            hash_ngram(ids.tolist(), position, order, seed, head, num_experts)
            for head, order in enumerate(orders)
        ]
        for position in range(len(ids))
    ]
    router = NgramRouter(num_experts=num_experts, orders=orders, seed=seed)
    assert router(ids).experts.tolist() == router(ids.int()).experts.tolist() == expected


def test_hash_values_never_change():
    """Saved tables depend on these values."""
    expected = [[874132, 106725, 928333], [400646, 927818, 334580], [854830, 222791, 951614]]
    assert NgramRouter()(torch.tensor([5, 0, 50_256])).experts.tolist() == expected


def test_distinct_bigrams_collide_no_more_than_random_rows():
    bigrams = torch.cartesian_prod(torch.arange(256), torch.arange(256))
    for seed in range(8):
        rows = NgramRouter(num_experts=2**16, orders=[2], seed=seed)(bigrams).experts[:, 1]
        assert len(rows.unique()) / 2**16 > 0.62  # Random rows would reach 1 - 1/e.


def test_output_and_gradients_match_the_definition_in_fp64():
    layer = randomize_weights(NgramExperts(DIM, num_experts=31, dtype=torch.float64))
    x, ids = draw_inputs()
    x, rows = x.double().requires_grad_(), layer.router(ids).experts
    down, up = (table.weight.detach().clone().requires_grad_() for table in (layer.down, layer.up))
    hidden = 1 + torch.einsum("bted,btd->bte", down[rows], x) / 4
    expected = torch.einsum("bte,bted->btd", hidden * 3**-0.5, up[rows])
    expected_grads = torch.autograd.grad(expected.sin().sum(), [x, down, up])
    actual = layer(x, ids)
    actual.sin().sum().backward()
    assert is_factored(layer)
    assert_close(actual, expected)
    assert_close([x.grad, *collect_gradients(layer).values()], expected_grads)


def test_token_reads_no_later_token(layer):
    x, ids = draw_inputs()
    assert_close(layer(x[:, :5], token_ids=ids[:, :5]), layer(x, token_ids=ids)[:, :5])


def test_token_reads_exactly_its_token_context(layer):
    x, ids = draw_inputs()
    expected, context = layer(x, token_ids=ids)[:, -1:], layer.token_context
    assert_close(layer(x[:, -1:], token_ids=ids[:, -context:]), expected)
    assert not layer(x[:, -1:], token_ids=ids[:, 1 - context :]).allclose(expected)


def test_token_reads_neither_padding_nor_the_previous_document(layer):
    x, ids = draw_inputs()
    expected, is_token = layer(x[:, 4:], token_ids=ids[:, 4:]), (torch.arange(9) != 3).expand(3, -1)
    assert_close(layer(x, token_ids=ids.where(is_token, -1))[:, 4:], expected)
    masked = layer(x.where(is_token[..., None], torch.nan), token_ids=ids, mask=is_token)
    assert_close(masked[:, 4:], expected)
    assert not masked[:, 3].any()


def test_empty_sequence_gives_an_empty_output(layer):
    x, ids = draw_inputs(length=0)
    assert layer(x, token_ids=ids).shape == x.shape


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_backend_matches_the_reference(backend):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    if backend == "triton":
        pytest.importorskip("triton")
    layer, results = randomize_weights(NgramExperts(DIM, num_experts=31, device=device)), []
    x, ids = (tensor.to(device) for tensor in draw_inputs())
    for name in "reference", backend:
        with peerage.use_backend(name), record_backend_calls() as calls:
            y = layer(x, ids)
            y.sin().sum().backward()
            results.append((y, collect_gradients(layer)))
        layer.zero_grad()
    assert (backend, "gather_sum") in calls
    assert_close(*results)


@pytest.mark.slow
def test_layer_compiles_without_a_graph_break(layer):
    x, ids = draw_inputs()
    mask, compiled = torch.rand(3, 9) < 0.8, copy.deepcopy(layer)
    compiled.compile(backend="aot_eager", fullgraph=True)
    for module in layer, compiled:
        module(x, token_ids=ids, mask=mask).sin().sum().backward()
    assert_close(collect_gradients(compiled), collect_gradients(layer))
    assert is_factored(compiled)


def test_quantized_layer_approximates_the_original(layer):
    x, ids = draw_inputs()
    expected = layer(x, token_ids=ids)
    assert (peerage.quantize(layer)(x, token_ids=ids) - expected).norm() < 0.02 * expected.norm()


def test_frozen_experts_get_no_gradient():
    layer, is_trainable = randomize_weights(NgramExperts(DIM, num_experts=7)), torch.arange(7) < 3
    layer(*draw_inputs(), is_trainable).sum().backward()
    for grad in collect_gradients(layer).values():
        assert grad.any(dim=1).equal(is_trainable)


@pytest.mark.parametrize("change", [{"seed": 1}, {"orders": (1, 2, 2)}])
def test_state_dict_of_another_hash_is_rejected(change):
    with pytest.raises(RuntimeError, match=f"saved with {next(iter(change))}="):
        NgramExperts(DIM, num_experts=7, **change).load_state_dict(
            NgramExperts(DIM, num_experts=7).state_dict()
        )


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [
        (None, "token_ids must be a tensor, not None"),
        (torch.zeros(3, 9), "token_ids must have dtype"),
        (torch.zeros(9, dtype=torch.int64), r"expected \[..., length, dim\] and"),
        (torch.zeros(3, 8, dtype=torch.int64), "token_ids has 8 positions, but x has 9"),
    ],
)
def test_invalid_token_ids_are_rejected(layer, token_ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer(draw_inputs()[0], token_ids=token_ids)


@pytest.mark.parametrize("orders", [(), (0,), (65,), (1.5,), 2])
def test_invalid_orders_are_rejected(orders):
    with pytest.raises(ValueError, match="must be one or more integers from 1 to 64"):
        NgramRouter(orders=orders)


@pytest.fixture(params=FFN_OPTIONS)
def model(request):
    ffn, options = FFN_OPTIONS[request.param]
    options = options | {"ffn": ffn, "ffn_blocks": [0, 1], "placement": "beside", "backbone": "modern"}
    transformer = peerage.Transformer(
        DIM, num_heads=2, num_layers=2, attn_size=4, rotary=True, shift_keys=True, **options
    )
    model = peerage.LanguageModel(transformer, vocab_size=VOCAB_SIZE, max_len=16, pad_token=0, eos_token=EOS)
    return randomize_weights(model).eval()


def test_cached_decoding_with_left_padding_matches_one_pass(model):
    tokens, cache = torch.randint(1, VOCAB_SIZE, (2, 9)), model.transformer.create_cache()
    tokens[1, :3] = 0
    with torch.no_grad():
        logits = torch.cat(
            [model(chunk, cache=cache) for chunk in tokens.split([2, 1, 1, 4, 1], dim=1)], dim=1
        )
    assert_close(logits[0], model(tokens[:1])[0])
    assert_close(logits[1, 3:], model(tokens[1:, 3:])[0])


def test_model_routes_a_document_independently_of_the_previous_one(model):
    routes, layer = [], model.transformer.blocks[0].experts
    token_reader = getattr(layer, "token_features", layer.router)
    token_reader.register_forward_hook(
        lambda module, args, output: routes.append(getattr(output, "experts", output))
    )
    model(torch.tensor([[1, 2, 3, EOS, 7, 8], [4, 5, 6, EOS, 7, 8]]))
    assert routes[0][0, 3:].equal(routes[0][1, 3:])
    assert not routes[0][0, :3].equal(routes[0][1, :3])
