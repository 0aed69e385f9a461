"""`create_optimizer`, and the Muon groups of `RowAdamW`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import peerage
from peerage.optim.muon import orthogonalize


def build_model(**options):
    options = {
        "num_heads": 2,
        "num_layers": 2,
        "attn_size": 4,
        "backbone": "modern",
        "rotary": True,
    } | options
    return peerage.LanguageModel(peerage.Transformer(12, **options), vocab_size=17, max_len=8)


def run_steps(model, optimizer, steps):
    for step in steps:
        tokens = torch.randint(17, (4, 8), generator=torch.Generator().manual_seed(step))
        nn.functional.cross_entropy(model(tokens).mT.float(), tokens.roll(1, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("shape", [(7, 50), (50, 7), (33, 33)])
def test_orthogonalize_applies_the_quintic_iteration_to_the_singular_values(shape):
    matrices = torch.randn(3, *shape, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert_close(orthogonalize(matrices), left * values[:, None] @ right)


def test_muon_group_matches_pytorch_muon_to_its_bf16_precision():
    initial = [torch.randn(shape) for shape in [(40, 9), (40, 9), (9, 40)]]
    actual, expected = ([nn.Parameter(weight.clone()) for weight in initial] for _ in range(2))
    optimizers = (
        peerage.RowAdamW([{"params": actual, "muon": True}], lr=0.1, weight_decay=0.2),
        torch.optim.Muon(expected, lr=0.1, weight_decay=0.2),
    )
    for _ in range(5):
        for param, other in zip(actual, expected, strict=True):
            param.grad = other.grad = torch.randn_like(param)
        for optimizer in optimizers:
            optimizer.step()
    for param, other, weight in zip(actual, expected, initial, strict=True):
        assert (param - other).norm() < 4 * torch.finfo(torch.bfloat16).eps * (other - weight).norm()


@pytest.mark.parametrize(
    ("options", "expert_matrices"),
    [
        ({"ffn": "ngram", "num_experts": 9}, []),
        ({"ffn": "peer", "num_experts": 400, "query_source": "both", "vocab_size": 17}, []),
        ({"ffn": "moe", "num_experts": 3}, ["1.experts.down", "1.experts.up"]),
    ],
)
def test_muon_trains_exactly_the_hidden_matrices(options, expert_matrices):
    model = build_model(placement="beside", **options)
    names = {param: name.removeprefix("transformer.blocks.") for name, param in model.named_parameters()}
    groups = peerage.create_optimizer(model).param_groups
    assert sorted(names[param] for group in groups for param in group["params"]) == sorted(names.values())
    (muon_group,) = (group for group in groups if group.get("muon"))
    projections = [name for name in names.values() if ".proj_" in name]
    assert [names[param] for param in muon_group["params"]] == projections + expert_matrices


def test_scheduler_scales_the_learning_rate_of_each_table():
    layer = peerage.NgramExperts(4, num_experts=1, orders=[1])
    optimizer = peerage.create_optimizer(layer, table_lr=0.01, output_lr_scale=25)
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    initial = copy.deepcopy(layer)
    layer(torch.randn(1, 4), torch.tensor([0])).sum().backward()
    optimizer.step()
    for name, expected_rms in ("down", 0.005), ("up", 0.125):
        update = layer.get_submodule(name).weight - initial.get_submodule(name).weight
        assert update.square().mean().sqrt().item() == pytest.approx(expected_rms, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "expected_beta"),
    [({"ffn": "ngram"}, 1), ({"query_source": "tokens", "vocab_size": 17}, 1), ({}, 0.99)],
)
def test_only_token_routed_tables_use_adagrad(options, expected_beta):
    model = build_model(num_experts=400, **options)
    groups = peerage.create_optimizer(model).param_groups
    betas = {param: group["table_beta"] for group in groups for param in group["params"]}
    assert [betas[param] for param in peerage.split_parameters(model)[0]] == [expected_beta] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dict_resumes_bitwise(dtype):
    model = build_model(ffn="ngram", num_experts=9, dtype=dtype)
    optimizer = peerage.create_optimizer(model, output_lr_scale=25)
    run_steps(model, optimizer, range(3))
    resumed_model = copy.deepcopy(model)
    resumed_optimizer = peerage.create_optimizer(resumed_model, output_lr_scale=25)
    resumed_optimizer.load_state_dict(optimizer.state_dict())
    for pair in (model, optimizer), (resumed_model, resumed_optimizer):
        run_steps(*pair, range(3, 6))
    assert_close(resumed_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_muon_rejects_a_vector():
    with pytest.raises(ValueError, match=r"Muon requires whole matrices.*shape \[3\]"):
        peerage.RowAdamW([{"params": [nn.Parameter(torch.zeros(3))], "muon": True}])
