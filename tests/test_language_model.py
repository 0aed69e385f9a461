"""`Transformer`, `LanguageModel`, sampling, and conversion from Haiku."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import peerage
from peerage.layers.settings import drop_settings
from peerage.models.sampling import Sampler

HAIKU_REFERENCE = np.load(Path(__file__).parent / "data" / "haiku_lm.npz")
MODEL_DIMENSIONS = {"num_heads": 3, "num_layers": 3, "attn_size": 6}


def load_haiku_params():
    params = {}
    for key in HAIKU_REFERENCE:
        if key.startswith("params:"):
            _, module, name = key.split(":")
            params.setdefault(module, {})[name] = HAIKU_REFERENCE[key]
    return params


def convert_haiku_params(params):
    return peerage.from_haiku(
        params, num_heads=int(HAIKU_REFERENCE["num_heads"]), pad_token=int(HAIKU_REFERENCE["pad_token"])
    )


def build_small_model(**options):
    transformer = peerage.Transformer(
        16, **MODEL_DIMENSIONS, num_experts=256, num_experts_per_head=4, **options
    )
    return peerage.LanguageModel(transformer, vocab_size=20, max_len=12, pad_token=0)


def test_from_haiku_matches_the_original_logits():
    tokens = torch.from_numpy(HAIKU_REFERENCE["tokens"])
    mask = tokens != int(HAIKU_REFERENCE["pad_token"])
    assert not mask.all()
    assert_close(
        convert_haiku_params(load_haiku_params())(tokens)[mask],
        torch.from_numpy(HAIKU_REFERENCE["logits"])[mask],
    )


def test_from_haiku_orders_the_blocks_of_a_deep_model_numerically():
    # Insert ten all-zero blocks, which act as the identity, between the two original blocks.
    original_params, params = load_haiku_params(), load_haiku_params()
    for block in range(1, 12):
        for module_type, count_per_block in ("layer_norm", 2), ("linear", 2), ("multi_head_attention", 1):
            for offset in range(count_per_block):
                source = f"transformer/{module_type}_{count_per_block + offset}"
                for module in (name for name in original_params if name.startswith(source)):
                    arrays = {name: array * (block == 11) for name, array in original_params[module].items()}
                    params[
                        module.replace(
                            source, f"transformer/{module_type}_{count_per_block * block + offset}"
                        )
                    ] = arrays
    params["transformer/layer_norm_24"] = original_params["transformer/layer_norm_4"]
    deep_model, tokens = convert_haiku_params(params), torch.from_numpy(HAIKU_REFERENCE["tokens"])
    assert len(deep_model.transformer.blocks) == 12
    assert_close(deep_model(tokens), convert_haiku_params(original_params)(tokens))


def test_from_haiku_names_missing_and_unexpected_keys():
    with pytest.raises(ValueError, match="extra:w"):
        convert_haiku_params(load_haiku_params() | {"extra": {"w": np.ones(1)}})
    with pytest.raises(ValueError, match="missing the key 'w' in module 'transformer/linear_3'"):
        convert_haiku_params(load_haiku_params() | {"transformer/linear_3": {}})


def test_dense_model_initialization_matches_haiku():
    transformer = peerage.Transformer(128, num_heads=4, num_layers=3, attn_size=24, ffn="dense")
    model = peerage.LanguageModel(transformer, vocab_size=300, max_len=200, pad_token=0)
    for name, param in drop_settings(model.state_dict()).items():
        if param.dim() == 1:
            assert param.eq(name.endswith("norm.weight")).all()
            continue
        untruncated_std = (
            (2 / (3 * param.shape[1])) ** 0.5 / 0.87963
            if "blocks" in name
            else 128**-0.5
            if "head" in name
            else 0.02
        )
        assert param.abs().max().item() == pytest.approx(2 * untruncated_std, rel=0.01)
        assert param.std().item() == pytest.approx(0.87963 * untruncated_std, rel=0.03)


def test_reset_parameters_initializes_a_model_built_on_the_meta_device():
    model = build_small_model(device="meta", activation=lambda: torch.nn.Sequential(torch.nn.PReLU()))
    for param in model.to_empty(device="cpu").parameters():
        param.data.fill_(torch.nan)
    model.reset_parameters()
    assert all(param.isfinite().all() for param in model.parameters())


def test_ffn_blocks_selects_the_expert_blocks_and_defaults_to_the_middle_block():
    def get_ffn_class_names(**options):
        return [type(block.ffn).__name__ for block in build_small_model(**options).transformer.blocks]

    assert get_ffn_class_names() == ["MLP", "PEER", "MLP"]
    assert get_ffn_class_names(ffn="pkm", ffn_blocks=[0, 2]) == ["PKM", "MLP", "PKM"]
    assert (
        len(peerage.split_parameters(build_small_model(ffn="lora", ffn_blocks=[0, 2], share_tables=True))[0])
        == 4
    )
    with pytest.raises(ValueError, match="must be from 0 to 2"):
        build_small_model(ffn_blocks=[3])


BACKBONE_OPTIONS = [{}, {"rotary": True, "shift_keys": True}]


@pytest.mark.parametrize("options", BACKBONE_OPTIONS, ids=str)
def test_cached_logits_match_full_forward(options):
    model, tokens = build_small_model(**options), torch.randint(4, (3, 12))
    cache = model.transformer.create_cache()
    chunk_logits = [model(chunk, cache=cache) for chunk in tokens.split([5, 1, 1, 4, 1], dim=1)]
    assert_close(torch.cat(chunk_logits, dim=1), model(tokens))


def test_left_padding_does_not_affect_logits_with_rotary_embeddings():
    model, tokens = build_small_model(**BACKBONE_OPTIONS[1]), torch.randint(1, 20, (2, 8))
    assert_close(model(torch.nn.functional.pad(tokens, (4, 0)))[:, 4:], model(tokens))


@pytest.mark.parametrize("options", BACKBONE_OPTIONS, ids=str)
@pytest.mark.slow
def test_model_learns_a_cycle_and_generates_it_beyond_max_len(options):
    model, cycle = build_small_model(**options), torch.randperm(19).add(1).repeat(4)
    optimizer, batch = peerage.RowAdamW(model.parameters(), lr=0.01), cycle.unfold(0, 13, 1)[:19]
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimizer.step()
    for prompt_length in 2, 30:
        assert model.generate(cycle[None, :prompt_length], 76 - prompt_length, temperature=0)[0].equal(cycle)


def test_left_padding_does_not_affect_generation():
    model = build_small_model()
    model.positions.weight.data *= 50
    padded = model.generate(torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]]), 8, temperature=0)
    assert padded[:1, 2:].equal(model.generate(torch.tensor([[5, 6]]), 8, temperature=0))


def test_generate_is_deterministic_per_seed_and_preserves_training_state():
    model, prompt = build_small_model(query_norm="batch"), torch.ones(2, 3, dtype=torch.int64)
    first, same_seed, other_seed = (model.generate(prompt, 40, seed=seed) for seed in (1, 1, 2))
    assert first.equal(same_seed)
    assert not first.equal(other_seed)
    assert first.ne(0).all()
    assert all(module.training for module in model.modules())
    assert model.transformer.blocks[1].ffn.router.query_norm.running_mean.eq(0).all()


@pytest.mark.parametrize(
    ("options", "expected_weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_sample_frequencies_match_expected_probabilities(options, expected_weights):
    tokens = Sampler(**options)(torch.tensor([1.0, 4, 2, 3]).log().expand(10_000, 4), None)
    counts = tokens[:, 0].bincount(minlength=4)
    probabilities = torch.tensor(expected_weights) / sum(expected_weights)
    standard_deviations = (10_000 * probabilities * (1 - probabilities)).sqrt()
    assert ((counts - 10_000 * probabilities).abs() <= 4 * standard_deviations).all()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1, 20]], "token 20 is out of range"),
        ([[1] * 13], "13 tokens exceed max_len=12"),
        ([[1.0]], "dtype"),
        ([1], "shape"),
    ],
)
def test_invalid_tokens_are_named_in_error(tokens, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        build_small_model()(torch.tensor(tokens))


def test_sampling_covers_low_probability_tokens_with_bf16_default_dtype():
    logits = torch.zeros(5000, 1000)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert len(Sampler()(logits, None).unique()) > 950
    finally:
        torch.set_default_dtype(torch.float32)


def test_sampling_rejects_non_finite_logits():
    with pytest.raises(FloatingPointError, match="not finite"):
        Sampler()(torch.tensor([[0, torch.nan]]), None)


def test_modern_backbone_matches_its_definition():
    transformer = peerage.Transformer(
        6, num_heads=1, num_layers=1, attn_size=4, ffn="dense", backbone="modern", dtype=torch.float64
    )
    x, (block,) = torch.randn(2, 5, 6, dtype=torch.float64), transformer.blocks

    def normalize(tensor):
        return tensor / (tensor.square().mean(dim=-1, keepdim=True) + 1e-6).sqrt()

    assert_close(transformer(x), normalize(normalize(x)))  # Each block starts as the identity.
    for param in transformer.parameters():
        torch.nn.init.normal_(param)
    hidden = normalize(x)
    projected = normalize(hidden) * block.attention_norm.weight @ block.attention.proj_in.weight.T
    queries, keys, values = projected.chunk(3, dim=2)
    scores = normalize(queries) @ normalize(keys).mT / 2 + torch.full((5, 5), -torch.inf).triu(1)
    hidden = hidden + scores.softmax(dim=2) @ values @ block.attention.proj_out.weight.T
    activations = (normalize(hidden) * block.ffn_norm.weight @ block.ffn.proj_in.weight.T).relu() ** 2
    hidden = hidden + activations @ block.ffn.proj_out.weight.T
    assert_close(transformer(x), normalize(hidden) * transformer.norm.weight)
