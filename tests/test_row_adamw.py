import copy
import io
import warnings

import pytest
import torch
from helpers import DIM, LAYERS, compute_loss, enable_dense_gradients, is_factored, to_dense
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import peerage
from peerage import RowAdamW

ROW = torch.tensor([[1]])


def run_steps(layer, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        compute_loss(layer, x).backward()
        optimizer.step()


def test_non_table_parameters_match_adamw():
    model, batches = nn.Linear(DIM, 3), torch.randn(5, 4, DIM)
    reference_model = copy.deepcopy(model)
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    run_steps(model, RowAdamW(model.parameters(), **options), batches)
    run_steps(reference_model, torch.optim.AdamW(reference_model.parameters(), **options), batches)
    assert_close(model.state_dict(), reference_model.state_dict())


def test_row_update_matches_the_documented_formula():
    table = peerage.Table(3, 4, dtype=torch.float64)
    optimizer, expected = RowAdamW(table.parameters(), table_lr=0.1), table.weight.detach().clone()
    bias_correction = second_moment = 0
    for grad in torch.randn(4, 1, 4, dtype=torch.float64):
        run_steps(lambda x: table.dot(ROW, x), optimizer, [grad])
        grad = to_dense(table.weight.grad)[1]
        bias_correction = 0.99 * bias_correction + 0.01
        second_moment = 0.99 * second_moment + 0.01 * grad.square().mean()
        expected[1] -= 0.1 * grad / ((second_moment / bias_correction).sqrt() + 1e-12)
    assert_close(table.weight.detach(), expected)
    assert optimizer.state[table.weight]["moments"].shape == (3, 2)


def test_table_beta_of_1_matches_pytorch_adagrad_on_rows_of_one_element():
    table = peerage.Table(5, 1)
    expected = torch.nn.Parameter(table.weight.detach().clone())
    optimizer = RowAdamW(table.parameters(), table_lr=0.1, table_beta=1)
    expected_optimizer = torch.optim.Adagrad([expected], lr=0.1, eps=1e-12)
    for _ in range(10):
        rows = torch.randint(5, (2, 1))
        run_steps(lambda x, rows=rows: table.dot(rows, x), optimizer, [torch.randn(2, 1)])
        expected.grad = to_dense(table.weight.grad)
        expected_optimizer.step()
    assert_close(table.weight, expected)


def test_dense_and_factored_gradients_give_the_same_update():
    layer, batches = LAYERS["peer"](dtype=torch.float64), torch.randn(3, 5, DIM, dtype=torch.float64)
    dense_layer = enable_dense_gradients(copy.deepcopy(layer))
    for module in layer, dense_layer:
        run_steps(module, RowAdamW(module.parameters()), batches)
    assert is_factored(layer)
    assert_close(layer.state_dict(), dense_layer.state_dict())


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"lr": 0.1}, 0.05), ({"lr": 0.1, "table_lr": 0.8}, 0.2), ({"lr": 0, "table_lr": 0.8}, 0.8)],
)
def test_scheduler_scales_the_table_learning_rate(options, expected):
    table = peerage.Table(3, 4, std=0)
    optimizer = RowAdamW(table.parameters(), **options)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.25)
    run_steps(lambda x: table.dot(ROW, x), optimizer, [torch.ones(1, 4)])
    assert_close(table.weight[1], torch.full((4,), -expected))


def test_small_updates_to_bf16_weights_accumulate():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = RowAdamW([weight], lr=1e-3, weight_decay=0)
    for _ in range(250):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.tolist() == [0.75] * 3
    weight.data.fill_(4)
    optimizer.step()
    assert weight.tolist() == [4] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resuming_from_state_dict_is_bitwise_exact(dtype):
    layer, batches = LAYERS["peer"](dtype=dtype), torch.randn(6, 20, DIM, dtype=dtype)
    optimizer, buffer = RowAdamW(layer.parameters(), lr=0.01, table_lr=0.03, seed=5), io.BytesIO()
    run_steps(layer, optimizer, batches[:3])
    torch.save([layer.state_dict(), optimizer.state_dict()], buffer)
    run_steps(layer, optimizer, batches[3:])

    resumed_layer = LAYERS["peer"](dtype=dtype)
    resumed_optimizer = RowAdamW(resumed_layer.parameters())
    layer_state, optimizer_state = torch.load(io.BytesIO(buffer.getvalue()))
    resumed_layer.load_state_dict(layer_state)
    with warnings.catch_warnings(action="error"):
        resumed_optimizer.load_state_dict(optimizer_state)
    run_steps(resumed_layer, resumed_optimizer, batches[3:])
    assert_close(resumed_layer.state_dict(), layer.state_dict(), rtol=0, atol=0)


class StepRecorder(TorchDispatchMode):
    """Records ops for a replay which, like that of a CUDA graph, freezes every value read on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, recorded_result in self.calls:
            if isinstance(result := op(*args, **kwargs), torch.Tensor):
                recorded_result.copy_(result)


@pytest.mark.parametrize("options", [{}, {"table_lr": 0.125}], ids=str)
def test_replaying_a_capturable_step_follows_the_lr_tensor_and_the_step_count(options):
    layer, x = LAYERS["peer"](dtype=torch.bfloat16), torch.randn(20, DIM, dtype=torch.bfloat16)
    expected_layer, lr = copy.deepcopy(layer), torch.tensor(2**-6)
    optimizer = RowAdamW(layer.parameters(), lr, capturable=True, **options)
    expected_optimizer = RowAdamW(expected_layer.parameters(), 2**-6, **options)
    for module in layer, expected_layer:
        compute_loss(module, x).backward()
    with StepRecorder() as recorder:
        optimizer.step()
    expected_optimizer.step()
    for value in 2**-5, 2**-9:
        lr.fill_(value)
        recorder.replay()
        expected_optimizer.param_groups[0]["lr"] = value
        expected_optimizer.step()
    assert_close(layer.state_dict(), expected_layer.state_dict(), rtol=0, atol=0)


def test_loading_a_state_keeps_capturable_and_the_lr_tensor():
    layer, lr = LAYERS["peer"](), torch.tensor(1.0)
    tables, others = peerage.split_parameters(layer)
    eager = RowAdamW([{"params": tables, "lr": 0.5}, {"params": others, "lr": 0.25}])
    capturable = RowAdamW([{"params": tables}, {"params": others}], lr, capturable=True)
    capturable.load_state_dict(eager.state_dict())
    assert capturable.param_groups[0]["lr"] is lr
    assert [(group["lr"].item(), group["capturable"]) for group in capturable.param_groups] == [
        (0.5, True),
        (0.25, True),
    ]
    expected_groups = eager.state_dict()["param_groups"]
    eager.load_state_dict(capturable.state_dict())
    assert eager.state_dict()["param_groups"] == expected_groups


def test_model_can_be_cast_or_unfrozen_after_optimizer_creation():
    layer = LAYERS["peer"]()
    layer.up.requires_grad_(False)
    optimizer = RowAdamW(layer.parameters())
    assert layer.up.weight not in optimizer.state
    initial_weight = layer.requires_grad_().double().up.weight.clone()
    run_steps(layer, optimizer, torch.randn(1, 5, DIM, dtype=torch.float64))
    assert not layer.up.weight.equal(initial_weight)
    assert "moments" in optimizer.state[layer.up.weight]


TABLE_REPLACEMENTS = {
    "table": lambda layer: setattr(layer, "up", peerage.Table(1200, DIM)),
    "weight": lambda layer: setattr(layer.up, "weight", nn.Parameter(torch.randn(1200, DIM))),
    "assign": lambda layer: layer.load_state_dict(LAYERS["peer"]().state_dict(), assign=True),
    "table that stays referenced": lambda layer: (layer.up, setattr(layer, "up", copy.deepcopy(layer.up))),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", TABLE_REPLACEMENTS)
def test_step_raises_after_a_table_is_replaced(name, frozen):
    layer = LAYERS["peer"]().requires_grad_(not frozen)
    optimizer = RowAdamW(layer.parameters())
    layer.requires_grad_()
    _references = TABLE_REPLACEMENTS[name](layer)
    with pytest.raises(RuntimeError, match=r"\[1200, 10\] was replaced after this optimizer was created"):
        run_steps(layer, optimizer, torch.randn(1, 5, DIM))


TABLE_REMOVALS = {
    "tie": lambda model: setattr(model[1], "up", model[0].up),
    "quantize": lambda model: peerage.quantize(model[1]),
    "delete": lambda model: model.pop(1),
}


@pytest.mark.parametrize("remove_table", TABLE_REMOVALS.values(), ids=TABLE_REMOVALS)
def test_training_continues_after_a_table_is_removed(remove_table):
    model = nn.Sequential(LAYERS["peer"](), LAYERS["peer"]())
    optimizer, initial_weight = RowAdamW(model.parameters()), model[0].up.weight.clone()
    remove_table(model)
    other_layer = LAYERS["peer"]()
    other_optimizer = RowAdamW(other_layer.parameters())
    run_steps(other_layer, other_optimizer, torch.randn(1, 5, DIM))
    run_steps(model, optimizer, torch.randn(1, 5, DIM))
    assert not model[0].up.weight.equal(initial_weight)


@pytest.mark.parametrize("prune_first", [True, False])
def test_pruned_table_updates_only_trainable_rows(prune_first):
    layer, trainable = LAYERS["peer"](), torch.arange(1200) % 2 == 0
    optimizer = None if prune_first else RowAdamW(layer.parameters())
    prune.random_unstructured(layer.up, "weight", 0.3)
    initial_weight = layer.up.weight_orig.clone()
    run_steps(
        lambda x: layer(x, trainable), optimizer or RowAdamW(layer.parameters()), torch.randn(3, 50, DIM)
    )
    changed = (layer.up.weight_orig != initial_weight).any(dim=1)
    assert changed[trainable].any()
    assert not changed[~trainable].any()


@pytest.mark.parametrize(
    "parametrize", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm]
)
def test_parametrized_table_gets_row_updates_and_rejects_frozen_rows(parametrize):
    layer, x = LAYERS["peer"](), torch.randn(5, DIM)
    parametrize(layer.up)
    optimizer = RowAdamW(layer.parameters())
    run_steps(layer, optimizer, [x])
    assert all("moments" in optimizer.state[param] for param in layer.up.parameters())
    with pytest.raises(ValueError, match="train_mem_mask cannot freeze rows of a parametrized table"):
        layer(x, torch.arange(1200) % 2 == 0)
    with pytest.raises(ValueError, match=r"up\.weight is pruned or parametrized"):
        peerage.quantize(layer)


@pytest.mark.parametrize(
    "options", [{"fused": True}, {"fused": False, "foreach": True, "maximize": False}], ids=str
)
def test_adamw_arguments_are_accepted(options):
    model, batches = nn.Linear(DIM, 3), torch.randn(3, 4, DIM)
    reference_model, arguments = copy.deepcopy(model), (0.1, (0.8, 0.9), 1e-3, 0.3, False)
    run_steps(model, RowAdamW(model.parameters(), *arguments, **options), batches)
    run_steps(
        reference_model, torch.optim.AdamW(reference_model.parameters(), *arguments, **options), batches
    )
    assert_close(model.state_dict(), reference_model.state_dict())


def test_state_dict_of_another_optimizer_is_rejected():
    layer = LAYERS["peer"]()
    with pytest.raises(ValueError, match="state_dict was not saved by RowAdamW"):
        RowAdamW(layer.parameters()).load_state_dict(torch.optim.AdamW(layer.parameters()).state_dict())


def test_updates_match_adamw_after_memory_format_change():
    model, batches = nn.Conv2d(3, 4, 2), torch.randn(4, 1, 3, 5, 5)
    reference_model = copy.deepcopy(model)
    for module, optimizer in (
        (model, RowAdamW(model.parameters())),
        (reference_model, torch.optim.AdamW(reference_model.parameters())),
    ):
        run_steps(module, optimizer, batches[:2])
        run_steps(module.to(memory_format=torch.channels_last), optimizer, batches[2:])
    assert_close(model.state_dict(), reference_model.state_dict())


def test_step_invalidates_a_graph_that_saved_the_table():
    table, x = peerage.Table(3, 4), torch.ones(1, 4, requires_grad=True)
    loss = table.dot(ROW, x).sum()
    loss.backward(retain_graph=True)
    RowAdamW(table.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_split_parameters_separates_the_tables():
    layer = LAYERS["peer"]()
    tables, others = peerage.split_parameters(nn.Sequential(layer, LAYERS["peer"](share_tables_with=layer)))
    assert [id(table) for table in tables] == [id(layer.down.weight), id(layer.up.weight)]
    assert len(others) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"table_lr": float("nan")},
        {"betas": (0.9, 1)},
        {"table_beta": 1.01},
        {"amsgrad": True},
        {"lr": torch.ones(2)},
    ],
    ids=str,
)
def test_error_names_the_invalid_hyperparameter(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        RowAdamW(nn.Linear(1, 1).parameters(), **options)
