"""A state dict records the settings that change a module's function, and a mismatch is rejected."""

import copy
import functools

import PEER_pytorch
import pytest
import torch
from helpers import DIM, LAYERS, get_output
from safetensors.torch import load, load_model, save, save_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import peerage
from peerage.layers.settings import drop_settings


def build_language_model(pad_token=0, **options):
    options = {"num_heads": 2, "num_layers": 2, "attn_size": 4, "num_experts": 16} | options
    return peerage.LanguageModel(
        peerage.Transformer(8, **options), vocab_size=9, max_len=4, pad_token=pad_token
    )


def convert_peer(**options):
    return peerage.from_peer_pytorch(PEER_pytorch.PEER(DIM, num_experts=36, heads=2, **options))


BUILDERS = LAYERS | {
    "router": functools.partial(peerage.Router, DIM, num_experts=64),
    "language model": build_language_model,
    "moe model": functools.partial(build_language_model, ffn="moe"),
    "converted": convert_peer,
}
ROUTER_CHANGES = [{"router_lr_scale": 0.0625}, {"normalize_keys": False}, {"product_key_topk": 2}]
MISMATCHES = [(name, change) for name in LAYERS for change in ROUTER_CHANGES]
MISMATCHES += [
    ("peer", {"activation": peerage.Tilt}),
    ("peer", {"activation": functools.partial(nn.GELU, "tanh")}),
    ("peer", {"num_experts_per_head": 5}),
    ("peer", {"non_competing_scores": True}),
    ("peer", {"pre_rmsnorm": False}),
    ("peer", {"query_norm": "batch"}),
    ("peer", {"activation": lambda: nn.Sequential(nn.GELU(), nn.Tanh())}),
    ("lora", {"activation": nn.ReLU}),
    ("attention", {"causal": False}),
    ("router", {"heads": 4, "dim_key": 10}),
    ("router", {"separate_embed_per_head": True}),
    ("language model", {"pad_token": 1}),
    ("language model", {"shift_keys": True}),
    ("language model", {"rotary": True}),
    ("language model", {"num_heads": 4, "attn_size": 2}),
    ("language model", {"activation": peerage.Tilt}),
    ("moe model", {"top_k": 1, "widening_factor": 2}),
    ("converted", {"non_competing_scores": False, "num_experts_per_head": 1}),
]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("name", "change"), MISMATCHES, ids=lambda value: str(value)[:30].split("<")[0])
def test_mismatch_is_named_in_error_before_any_weight_changes(name, change, strict):
    state_dict, module = load(save(BUILDERS[name](**change).state_dict())), BUILDERS[name]()
    initial_state_dict = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=rf"saved with .*\b{next(iter(change))}\b"):
        nn.Sequential(module).load_state_dict(
            {f"0.{key}": value for key, value in state_dict.items()}, strict
        )
    assert_close(module.state_dict(), initial_state_dict, rtol=0, atol=0)


def test_converted_state_dict_is_rejected_by_a_default_layer():
    layer = peerage.PEER(DIM, num_experts=36, heads=2, num_experts_per_head=4, share_keys=False)
    converted = convert_peer(non_competing_scores=False, num_experts_per_head=4)
    with pytest.raises(RuntimeError, match=r"saved with normalize_keys=False, router_lr_scale=1\.0"):
        layer.load_state_dict(converted.state_dict())


def test_functionally_equivalent_settings_are_accepted():
    saved = LAYERS["peer"](activation=nn.ReLU, dropout=0.5, product_key_topk=9).eval()
    layer, x = LAYERS["peer"](activation=functools.partial(nn.ReLU, inplace=True)), torch.randn(3, DIM)
    layer.load_state_dict(saved.state_dict())
    assert_close(layer(x), saved(x))


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward_function, self.call_count = function, 0


def test_activation_is_identified_by_its_function_and_not_by_its_wrapper_or_state():
    saved, matching_layer, mismatched_layer = (
        LAYERS["peer"](activation=functools.partial(FunctionModule, function))
        for function in (torch.tanh, torch.tanh, torch.relu)
    )
    saved.activation.call_count += 1
    saved.activation = checkpoint_wrapper(saved.activation)
    matching_layer.load_state_dict(saved.state_dict())
    with pytest.raises(RuntimeError, match=r"saved with activation\.forward_function='tanh'"):
        mismatched_layer.load_state_dict(saved.state_dict())


def test_state_dict_without_records_loads_into_other_settings():
    saved, layer = LAYERS["peer"](num_experts_per_head=5), LAYERS["peer"]()
    state_dict = drop_settings(saved.state_dict())
    layer.load_state_dict(state_dict)
    assert_close(drop_settings(layer.state_dict()), state_dict)


@pytest.mark.parametrize(
    "transform", [torch.Tensor.bfloat16, torch.Tensor.half, lambda value: sum([value / 3] * 3)]
)
def test_record_survives_casting_and_averaging(transform):
    saved = LAYERS["peer"](activation=peerage.Tilt)
    state_dict = {key: transform(value) for key, value in saved.state_dict().items()}
    saved.load_state_dict(state_dict)
    with pytest.raises(RuntimeError, match="saved with activation='Tilt'"):
        LAYERS["peer"]().load_state_dict(state_dict)


@pytest.mark.parametrize("value", [0, 300, torch.nan, torch.inf])
def test_corrupt_record_is_named_in_error(value):
    state_dict = LAYERS["peer"]().state_dict()
    state_dict["router._extra_state"][0] = value
    with pytest.raises(RuntimeError, match=r"router\._extra_state is not a valid settings record"):
        LAYERS["peer"]().load_state_dict(state_dict)


def build_two_layers(shared):
    first = LAYERS["peer"]()
    return nn.Sequential(first, LAYERS["peer"](share_tables_with=first if shared else None))


def test_separate_tables_are_not_loaded_into_a_shared_table():
    with pytest.raises(RuntimeError, match=r"0\.down\.weight and 1\.down\.weight differ"):
        build_two_layers(shared=True).load_state_dict(build_two_layers(shared=False).state_dict())
    layer = LAYERS["peer"]()
    layer.up.weight = layer.down.weight
    with pytest.raises(RuntimeError, match=r"down\.weight and up\.weight differ"):
        layer.load_state_dict(LAYERS["peer"]().state_dict())


@pytest.mark.parametrize("shared", [True, False])
def test_shared_tables_load_repeatedly(shared):
    model, x = build_two_layers(shared), torch.randn(3, DIM)
    for saved in build_two_layers(shared=True), build_two_layers(shared=True):
        model.load_state_dict({key: value.clone() for key, value in saved.state_dict().items()})
        assert_close(get_output(model(x)), saved(x))


def test_shared_tables_round_trip_through_safetensors(tmp_path):
    saved, model, x = build_two_layers(shared=True), build_two_layers(shared=True), torch.randn(3, DIM)
    save_model(saved, tmp_path / "model.safetensors")
    load_model(model, tmp_path / "model.safetensors")
    assert_close(model(x), saved(x))
