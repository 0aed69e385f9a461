"""Compatibility of every layer with standard PyTorch features."""

import copy
import pickle

import pytest
import torch
from helpers import (
    DIM,
    LAYERS,
    collect_gradients,
    compute_loss,
    enable_dense_gradients,
    get_output,
    is_factored,
)
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

import peerage


@pytest.fixture(params=LAYERS)
def build_layer(request):
    return LAYERS[request.param]


@pytest.fixture
def layer(build_layer):
    return build_layer()


@pytest.fixture
def x():
    return torch.randn(9, 2, DIM)


def assert_median_close(actual, expected):
    """Bound the median relative error per token, because 16-bit rounding reroutes a few tokens."""
    errors = (actual - expected).flatten(2).norm(dim=2) / expected.flatten(2).norm(dim=2)
    assert errors.median() < 16 * torch.finfo(actual.dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_16_bit_outputs_and_fp32_gradients(layer, x, dtype):
    with torch.autocast("cpu", dtype):
        y = get_output(layer(x))
        assert get_output(layer(x.to(dtype))).dtype == y.dtype == dtype
    assert_median_close(y, get_output(layer(x)))
    y.sum().backward()
    assert is_factored(layer)
    assert all(param.grad.dtype == torch.float32 for param in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_layer_trains_after_dtype_cast(layer, x, dtype):
    expected = get_output(layer(x))
    y = get_output(layer.to(dtype)(x.to(dtype)))
    assert y.dtype == dtype
    assert_median_close(y.float() if dtype == torch.float64 else y, expected)
    y.sum().backward()
    peerage.RowAdamW(layer.parameters(), lr=0.01).step()
    assert get_output(layer(x.to(dtype))).sum() < y.sum()


def test_grad_scaler_unscales_and_skips_an_overflow(layer, x):
    reference_layer, scaler = copy.deepcopy(layer), torch.amp.GradScaler("cpu")
    compute_loss(reference_layer, x).backward()
    peerage.RowAdamW(reference_layer.parameters()).step()
    optimizer = peerage.RowAdamW(layer.parameters())
    for factor in torch.inf, 1:
        optimizer.zero_grad()
        scaler.scale(compute_loss(layer, x) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert is_factored(layer)
    assert scaler.get_scale() == 2**15
    assert_close(layer.state_dict(), reference_layer.state_dict())


def test_layer_is_trainable_after_inference_mode(build_layer, layer, x):
    with torch.inference_mode():
        y = layer(x)
        assert get_output(build_layer()(x)).isfinite().all()
    assert_close(y, layer(x))
    compute_loss(layer, x).backward()
    assert len(collect_gradients(layer)) == len(list(layer.parameters()))


def test_frozen_tables_pass_gradients_through(layer, x):
    unfrozen_layer = copy.deepcopy(layer)
    tables, dense_parameters = peerage.split_parameters(layer)
    for table in tables:
        table.requires_grad_(False)
    for module in layer, unfrozen_layer:
        compute_loss(module, x).backward()
    assert len(collect_gradients(layer)) == len(dense_parameters)
    assert_close(
        collect_gradients(layer),
        {name: collect_gradients(unfrozen_layer)[name] for name in collect_gradients(layer)},
    )


def test_non_contiguous_input_matches_contiguous_input(layer):
    x = torch.randn(2 * DIM, 9, 2).permute(2, 1, 0)[..., ::2]
    assert_close(layer(x), layer(x.contiguous()))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))], ids=["deepcopy", "pickle"]
)
def test_copy_is_independent_of_the_original(layer, x, clone):
    compute_loss(layer, x).backward()
    copied_layer, expected = clone(layer), layer(x)
    assert_close(copied_layer(x), expected)
    compute_loss(copied_layer, x).backward()
    peerage.RowAdamW(copied_layer.parameters()).step()
    assert is_factored(copied_layer)
    assert_close(layer(x), expected)


def test_state_dict_round_trips_through_safetensors(build_layer, layer, x):
    restored = build_layer()
    restored.load_state_dict(load(save(layer.state_dict())))
    assert_close(restored(x), layer(x), rtol=0, atol=0)


@pytest.mark.parametrize("recursive", [True, False])
def test_reset_parameters_initializes_a_layer_built_on_the_meta_device(build_layer, x, recursive):
    layer, reference_layer = build_layer(device="meta", query_norm="batch"), build_layer(query_norm="batch")
    assert all(tensor.is_meta for tensor in [*layer.parameters(), *layer.buffers()])
    assert get_output(layer(x.to("meta"))).shape == get_output(reference_layer(x)).shape
    for tensor in layer.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    # FSDP resets every module that directly holds parameters.
    modules_with_parameters = [module for module in layer.modules() if list(module.parameters(recurse=False))]
    for module in [layer] if recursive else modules_with_parameters:
        module.reset_parameters()
    for actual, expected in zip(layer.parameters(), reference_layer.parameters(), strict=True):
        assert actual.norm().item() == pytest.approx(expected.norm().item(), rel=0.25)
    assert get_output(layer.eval()(x)).isfinite().all()


INITIALIZER_PREDICATES = {
    "isinstance": lambda module: isinstance(module, nn.Linear | nn.Embedding),
    "class name": lambda module: "Linear" in type(module).__name__,
}


@pytest.mark.parametrize("should_initialize", INITIALIZER_PREDICATES.values(), ids=INITIALIZER_PREDICATES)
def test_generic_initializer_leaves_the_router_unchanged(layer, should_initialize):
    router = next(module for module in layer.modules() if isinstance(module, peerage.Router))
    expected = copy.deepcopy(router.state_dict())
    layer.apply(lambda module: should_initialize(module) and nn.init.normal_(module.weight, std=0.02))
    assert_close(router.state_dict(), expected, rtol=0, atol=0)


def test_double_backward_matches_dense_gradients(layer):
    layer, x = layer.double(), torch.randn(1, 3, DIM, dtype=torch.float64, requires_grad=True)
    dense_grad_layer = enable_dense_gradients(copy.deepcopy(layer))
    # PyTorch's fused attention raises an error on double backward. The math backend supports it.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(lambda x: get_output(layer(x)), x, fast_mode=True)
        for module in layer, dense_grad_layer:
            first_order_gradients = torch.autograd.grad(
                compute_loss(module, x), [x, *module.parameters()], create_graph=True
            )
            sum(grad.square().sum() for grad in first_order_gradients).backward()
    assert_close(collect_gradients(layer), collect_gradients(dense_grad_layer))


def test_forward_mode_ad_raises_not_implemented_error(layer, x):
    with pytest.raises(NotImplementedError, match=r"forward.mode"):
        torch.func.jvp(lambda x: get_output(layer(x)), (x,), (x,))


def test_offloading_keeps_the_output_and_the_routing_statistics(layer, x):
    import accelerate

    results = []
    for module in copy.deepcopy(layer), accelerate.cpu_offload(layer, "cpu"):
        with peerage.routing_stats(module) as stats, torch.no_grad():
            results.append((module(x), [layer_stats.load for layer_stats in stats.values()]))
    assert all(param.is_meta for param in layer.parameters())
    assert_close(*results)


def test_exported_program_supports_dynamic_shapes(layer, x):
    program = torch.export.export(layer.eval(), (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    longer_input = torch.randn(9, 23, DIM)
    assert_close(program.module()(longer_input), layer(longer_input))
