"""Grafts that route on tokens read exactly the tokens that they may, or raise."""

import copy

import peft
import pytest
import torch
import transformers
from helpers import collect_gradients
from hf_helpers import MASK, SMALL_GRAFT, TOKENS, add_random_graft, compute_logits
from torch.testing import assert_close

import peerage
from peerage.hf import calibrate, graft, load_graft, save_graft
from peerage.hf.attachment import get_grafts

EOS = 299
ROUTINGS = {
    "ngram": {"layer": "ngram", "orders": (1, 2, 4)},
    "tokens": {"query_source": "tokens", "query_order": 3},
    "both": {"query_source": "both"},
}


@pytest.fixture
def model(build_base):
    return add_random_graft(build_base("llama"), layer="ngram")


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_experts_equal_the_bare_layer_on_each_document(build_base, model_type, routing, replace):
    model = add_random_graft(build_base(model_type), **ROUTINGS[routing], replace=replace)
    (module,), calls = get_grafts(model), []
    module.register_forward_hook(lambda module, args, output: calls.append((args[0], output)))
    # Padding, a document, EOS, a document, a position reset, a document, and padding.
    tokens = torch.tensor([[5, 6, 7, 8, 9, 10, EOS, 11, 12, 13, 14, 15, 16, 17]])
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 3]])
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0]])
    model(tokens, attention_mask=mask, position_ids=positions)
    x, output = (tensor.view(1, 14, -1) for tensor in calls[0])
    for document in slice(2, 6), slice(7, 10), slice(10, 13):
        assert_close(output[:, document], module.experts(x[:, document], token_ids=tokens[:, document]))
    assert not output[mask == 0].any()


def test_cached_chunks_equal_one_call_across_boundaries(build_base, model_type):
    model = add_random_graft(build_base(model_type), **ROUTINGS["ngram"])
    tokens, positions = TOKENS.clone(), torch.tensor([[0, 1, 2, 3, 0, 1, 2]])
    tokens[0, 1] = EOS
    expected = model(tokens, attention_mask=MASK, position_ids=positions).logits
    for cache in transformers.DynamicCache(), transformers.StaticCache(model.config, 9):
        logits = [
            model(
                tokens[:, start:stop],
                attention_mask=MASK[:, :stop],
                position_ids=positions[:, start:stop],
                cache=cache,
            ).logits
            for start, stop in ((0, 2), (2, 3), (3, 4), (4, 5), (5, 7))
        ]
        assert_close(torch.cat(logits, dim=1)[MASK == 1], expected[MASK == 1])


def test_cache_operations_apply_to_the_tokens(model):
    expected, cache = compute_logits(model), torch.no_grad()(model)(TOKENS, return_dict=False)[1]
    cache = copy.deepcopy(cache)
    cache.crop(-3)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 0]))
    cache.reorder_cache(torch.tensor([1, 0]))
    assert_close(model(TOKENS[::2, 4:], cache=cache).logits, expected[::2, 4:])
    cache.reset()
    assert_close(model(TOKENS, cache=cache).logits, expected)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_sliding_window_generation_equals_uncached(build_base, options):
    config = build_base("mistral").config
    config.sliding_window = 3
    model = add_random_graft(
        transformers.AutoModelForCausalLM.from_config(config).eval(), **ROUTINGS["ngram"]
    )
    common = {
        "attention_mask": MASK,
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(TOKENS, **common, use_cache=False)
    assert_close(model.generate(TOKENS, **common, **options).logits, expected.logits)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_each_call_with_its_own_tokens(build_base, model_type, use_reentrant):
    def compute_gradients():
        model.zero_grad()
        sum(model(tokens).logits.sin().mean() for tokens in (TOKENS, TOKENS.flip(1))).backward()
        return collect_gradients(model)

    model = add_random_graft(build_base(model_type).train(), layer="ngram")
    expected = compute_gradients()
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_close(compute_gradients(), expected)


def test_soft_prompt_separates_like_padding(model):
    calls = []
    get_grafts(model)[0].experts.router.register_forward_hook(lambda *arguments: calls.append(arguments[2]))
    model(TOKENS)
    model(inputs_embeds=torch.cat([torch.randn(3, 2, 32), model.get_input_embeddings()(TOKENS)], dim=1))
    assert calls[1].experts[:, 2:].equal(calls[0].experts)


def test_embeddings_of_unknown_tokens_raise(model):
    embedding = model.get_input_embeddings()
    embeddings = embedding(TOKENS)
    with pytest.raises(ValueError, match=r"inputs_embeds\[0, 0\] is not the embedding"):
        model(inputs_embeds=embeddings + 0.01)
    embeddings[1, 3] += 0.01
    with pytest.raises(ValueError, match=r"inputs_embeds\[1, 3\] is not the embedding"):
        model(inputs_embeds=embeddings)
    embedding.weight[290] = embedding.weight[TOKENS[0, 2]]
    with pytest.raises(ValueError, match=r"inputs_embeds\[0, 2\] is not the embedding of exactly one"):
        model(inputs_embeds=embedding(TOKENS))


def test_calls_with_unknown_tokens_raise(build_base, model):
    with pytest.raises(ValueError, match="the cache's 7 tokens are unknown"):
        model(TOKENS, cache=build_base("llama")(TOKENS).cache)
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[3, 7\], not \[3, 1, 7, 7\]"):
        model(TOKENS, attention_mask=torch.ones(3, 1, 7, 7, dtype=torch.bool).tril())
    model(TOKENS)
    with pytest.raises(RuntimeError, match="only inside a call of the LlamaModel"):
        model.model.layers[0].mlp(torch.randn(3, 7, 32))
    with pytest.raises(ValueError, match="prefix tuning"):
        peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))(
            TOKENS
        )


def test_unsupported_arguments_are_rejected(build_base):
    with pytest.raises(ValueError, match="query_source='tokens' requires layer='peer'"):
        graft(build_base(), **SMALL_GRAFT, layer="pkm", query_source="tokens")
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=1)
    with pytest.raises(ValueError, match="one sequence of token IDs"):
        graft(transformers.T5Model(config), 64, layer="ngram", modules=["decoder.block.0.layer.2"])


@pytest.mark.parametrize("routing", ROUTINGS)
def test_calibrated_graft_trains_and_round_trips(build_base, tmp_path, routing):
    model = graft(build_base("llama"), **SMALL_GRAFT, **ROUTINGS[routing], blocks=[0, 1])
    calibrate(model, [TOKENS])
    assert get_grafts(model)[0].gain != 1
    assert compute_logits(model).equal(compute_logits(build_base("llama")))
    (initial_loss := model(TOKENS, labels=TOKENS).loss).backward()
    peerage.RowAdamW(model.parameters(), lr=0.01).step()
    assert model(TOKENS, labels=TOKENS).loss < initial_loss
    save_graft(model, tmp_path)
    base = build_base("llama")
    base.config.eos_token_id = TOKENS[0, 3].item()  # Chat templates change it, which must not affect routing.
    for _ in range(2):
        assert compute_logits(load_graft(base, tmp_path)).equal(compute_logits(model))


@pytest.mark.slow
def test_model_compiles_to_one_graph(model):
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(TOKENS, attention_mask=MASK).logits, model(TOKENS, attention_mask=MASK).logits)
