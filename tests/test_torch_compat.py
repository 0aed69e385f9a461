"""Each private PyTorch name does what peerage assumes, and no other module uses one."""

import ast
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import DIM, LAYERS, LargestAllocation, collect_gradients, compute_loss
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import peerage
from peerage.ops import matmul
from peerage.utils import torch_compat


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def test_no_other_module_uses_a_private_name_of_another_library():
    paths = [path for path in Path(peerage.__file__).parent.rglob("*.py") if path.name != "torch_compat.py"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    # These two belong to the documented interfaces of named tuples and of transformers' models.
    defined, used = {"_replace", "_asdict", "_fields", "_gradient_checkpointing_func"}, set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.ImportFrom(module, names) if not module.startswith("peerage"):
                used.update(module.split("."), (alias.name for alias in names))
    pytorch_names = {*dir(nn.Module()), *dir(torch.Tensor)}
    assert {name for name in used - defined | (used | defined) & pytorch_names if is_private(name)} == set()


OPTIONAL_PRIVATE_NAMES = [
    "_count_dispatch_modes",
    "_are_transforms_active",
    "_is_forward_grad_enabled",
    "_below_autograd_guard",
    "_global_hooks",
    "_global_pre_hooks",
    "_unsafe_view",
    "_onednn_linear",
    "_get_graph_task_id",
]


@pytest.mark.parametrize("name", OPTIONAL_PRIVATE_NAMES)
def test_optional_private_name_exists_and_its_fallback_gives_equal_results(monkeypatch, name):
    monkeypatch.setattr(matmul, "_MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(matmul, "_SLOW_DTYPES", [torch.float32])
    layer, x = LAYERS["peer"](), torch.randn(2, 3, DIM)

    def compute_results():
        layer.zero_grad()
        compute_loss(layer, x).backward()
        with torch.no_grad():
            return layer(x), collect_gradients(layer)

    expected = compute_results()
    assert getattr(torch_compat, name) is not None
    monkeypatch.setattr(
        torch_compat, name, torch_compat._find_private_attribute("_C.removed_in_this_release")
    )
    assert_close(compute_results(), expected)


def test_converting_module_intercepts_conversions():
    class NegatingLinear(nn.Linear, torch_compat.ConvertingModule):
        def convert_tensor(self, convert, tensor):
            return -convert(tensor)

    model = nn.Sequential(NegatingLinear(2, 3))
    expected = -model[0].weight.double()
    assert_close(model.double()[0].weight, expected)


def test_dispatch_mode_is_detected():
    assert not torch_compat.may_have_dispatch_mode()
    with LargestAllocation():
        assert torch_compat.may_have_dispatch_mode()


def test_each_backward_pass_has_its_own_id():
    x, pass_ids = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: pass_ids.append(torch_compat.get_backward_pass_id()))
    for _ in range(2):
        x.sin().backward()
    assert len({*pass_ids, None}) == 3
    assert torch_compat.get_backward_pass_id() is None


def test_version_counts_in_place_ops_such_as_foreach_copy():
    target = torch.zeros(2, dtype=torch.bfloat16)
    version = torch_compat.get_version(target)
    torch_compat.foreach_copy_([target], [torch.ones(2)])
    assert target.tolist() == [1, 1]
    assert torch_compat.get_version(target) > version


def test_transform_is_detected():
    assert not torch_compat.may_have_transform()
    assert torch.vmap(lambda x: x * torch_compat.may_have_transform())(torch.ones(1))


def test_autograd_function_is_detected():
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx: torch_compat.may_be_in_autograd_function())

    assert Probe.apply()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not torch_compat.may_be_in_autograd_function()


def test_forward_hooks_are_detected():
    module, hooks = nn.Identity(), nn.modules.module
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        hooks.register_module_forward_hook,
        hooks.register_module_forward_pre_hook,
    ):
        assert not torch_compat.may_have_forward_hooks(module)
        with register(lambda *args: None):
            assert torch_compat.may_have_forward_hooks(module)


def test_autograd_dispatch_is_skipped():
    x = torch.ones(1, requires_grad=True)
    with torch_compat.skip_autograd_dispatch():
        assert (x * 2).grad_fn is None


def test_reshape_shares_memory_and_is_not_a_view():
    x = torch.randn(6, 2)
    reshaped = torch_compat.reshape_without_view(x, (2, 3, 2))
    assert (reshaped.shape, reshaped.data_ptr(), reshaped._base) == ((2, 3, 2), x.data_ptr(), None)


def test_onednn_linear_equals_linear():
    arguments = torch.randn(5, 7), torch.randn(3, 7), torch.randn(3)
    assert_close(torch_compat.run_onednn_linear(*arguments), F.linear(*arguments))


def test_gradient_utilities_call_the_foreach_ops():
    called_ops = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called_ops.add(op.overloadpacket)
            return op(*args, **(kwargs or {}))

    weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW([weight], foreach=True)
    scaler.scale(weight.sum()).backward()
    with Recorder():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([weight], 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    names = "foreach_norm", "foreach_mul_", "foreach_div_", "foreach_zero_", "check_finite_and_unscale_"
    assert {getattr(torch_compat, name) for name in names} <= called_ops


def test_is_exporting_is_true_only_under_export():
    class Probe(nn.Module):
        def forward(self, x):
            return x * torch_compat.is_exporting()

    x = torch.ones(1)
    assert not Probe()(x)
    assert not torch.compile(Probe(), backend="eager", fullgraph=True)(x)
    assert torch.export.export(Probe(), (x,)).module()(x)


def test_device_assertion_reports_its_message():
    torch_compat.assert_on_device(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the message"):
        torch_compat.assert_on_device(torch.tensor(False), "the message")


def test_exclusions_from_ddp_accumulate():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    torch_compat.exclude_from_ddp(model, ["0.weight"])
    torch_compat.exclude_from_ddp(model, ["1.bias"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert nn.parallel.DistributedDataParallel(model).parameters_to_ignore == {"0.weight", "1.bias"}
    finally:
        dist.destroy_process_group()


def test_autograd_sequence_numbers_identify_the_running_node():
    x, sequence_numbers = torch.ones((), requires_grad=True), []
    expected = torch_compat.get_next_autograd_sequence_number()
    y = x * 2
    y.register_hook(lambda grad: sequence_numbers.append(torch_compat.get_running_autograd_sequence_number()))
    y.sin().backward()
    assert sequence_numbers == [expected]
    assert torch_compat.get_running_autograd_sequence_number() is None


def test_fake_tensors_are_recognized():
    with FakeTensorMode():
        fake = torch.ones(1)
    assert torch_compat.is_fake(fake)
    assert not torch_compat.is_fake(torch.ones(1))


def test_tree_functions_visit_nested_arguments():
    assert torch_compat.tree_leaves(((1, [2]), {"a": "b"})) == [1, 2, "b"]
    assert torch_compat.tree_map_only(int, str, ([1], {"a": 2.0})) == (["1"], {"a": 2.0})


def test_subclass_torch_function_can_be_disabled():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(1).as_subclass(Subclass)
    with torch_compat.disable_subclass_torch_function():
        assert type(x + 1) is torch.Tensor


def test_wrapper_tensor_raises_on_raw_storage_access():
    class Wrapper(torch_compat.WrapperTensor):
        __torch_dispatch__ = classmethod(lambda cls, *args: NotImplemented)

    wrapper, target = Wrapper((2, 3), torch.float32, torch.device("cpu")), torch.ones(1)
    assert wrapper.shape == (2, 3)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        wrapper.data_ptr()
    with pytest.raises(RuntimeError, match="a Wrapper has no storage"):
        target.data = wrapper
    with pytest.raises(RuntimeError, match="a Wrapper has no storage"):
        wrapper.untyped_storage().share_memory_()
    assert target.tolist() == [1]
