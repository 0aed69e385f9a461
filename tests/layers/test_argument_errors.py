"""Errors that `Router` raises use the argument names of the constructor that the user called."""

import re

import pytest

import peerage


def build_pkm_transformer(**ffn_options):
    return peerage.Transformer(8, num_heads=2, num_layers=1, attn_size=4, ffn="pkm", **ffn_options)


@pytest.mark.parametrize(
    ("layer_class", "options", "expected"),
    [
        (peerage.PK, {"num_keys": 5, "final_topk": 26}, "final_topk=26 exceeds max_index=25"),
        (peerage.PK, {"final_topk": 0}, "final_topk=0 must be at least 1"),
        (peerage.PKM, {"num_values": 25, "topk": 26}, "topk=26 exceeds num_values=25"),
        (peerage.PKM, {"num_values": 101}, "num_values=101 does not split"),
        (peerage.PKM, {"topk": 1}, "a softmax over topk=1 is always 1"),
        (
            peerage.PKAttention,
            {"num_key_values": 25, "key_value_pk_topk": 26},
            "key_value_pk_topk=26 exceeds num_key_values=25",
        ),
        (peerage.PKAttention, {"num_key_values": 101}, "num_key_values=101 does not split"),
    ],
)
def test_router_error_uses_the_argument_names_of_the_layer(layer_class, options, expected):
    with pytest.raises(ValueError, match=f"^{re.escape(expected)}"):
        layer_class(8, **options)


@pytest.mark.parametrize("count_name", ["num_experts", "num_values"])
@pytest.mark.parametrize("topk_name", ["num_experts_per_head", "topk"])
def test_transformer_error_uses_the_argument_names_of_the_caller(count_name, topk_name):
    with pytest.raises(ValueError, match=f"^{topk_name}=26 exceeds {count_name}=25$"):
        build_pkm_transformer(**{count_name: 25, topk_name: 26})
