"""Every private PyTorch name that peerage uses. `tests/test_torch_compat.py` has a test for each.

The names that are only optimizations are looked up with `_find_private_attribute`. If a PyTorch release
removes one, its callers fall back to the public API.
"""

import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Names that are only optimizations.


def _find_private_attribute(path: str) -> Any:
    """Return the attribute `torch.<path>`, or None if this PyTorch release lacks it."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


_count_dispatch_modes = _find_private_attribute("_C._len_torch_dispatch_stack")
_are_transforms_active = _find_private_attribute("_C._are_functorch_transforms_active")
_is_forward_grad_enabled = _find_private_attribute("_C._is_fwd_grad_enabled")
_below_autograd_guard = _find_private_attribute("_C._AutoDispatchBelowAutograd")
_global_hooks = _find_private_attribute("nn.modules.module._global_forward_hooks")
_global_pre_hooks = _find_private_attribute("nn.modules.module._global_forward_pre_hooks")
_unsafe_view = _find_private_attribute("ops.aten._unsafe_view.default")
_onednn_linear = _find_private_attribute("ops.mkldnn._linear_pointwise")
_get_graph_task_id = _find_private_attribute("_C._current_graph_task_id")


def may_have_dispatch_mode() -> bool:
    """Return whether a `TorchDispatchMode` may be active."""
    return _count_dispatch_modes is None or _count_dispatch_modes() > 0


def may_have_transform() -> bool:
    """Return whether a `torch.func` transform, such as `vmap`, may be active."""
    return _are_transforms_active is None or _are_transforms_active()


def may_be_in_autograd_function() -> bool:
    """Return whether the caller may be inside the `forward` of a `torch.autograd.Function`."""
    if torch.is_inference_mode_enabled():
        return False
    return _is_forward_grad_enabled is None or not _is_forward_grad_enabled()


def may_have_forward_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` may run a forward hook or pre-hook, its own or a global one."""
    if _global_hooks is None or _global_pre_hooks is None or _global_hooks or _global_pre_hooks:
        return True
    attributes = module.__dict__
    return bool(attributes.get("_forward_hooks", True) or attributes.get("_forward_pre_hooks", True))


def skip_autograd_dispatch() -> AbstractContextManager[Any]:
    """Return a context in which ops skip their autograd kernel, for calls that need no gradient."""
    return nullcontext() if _below_autograd_guard is None else _below_autograd_guard()


def reshape_without_view(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a temporary tensor so that autograd does not track the result as a view."""
    return tensor.view(shape).clone() if _unsafe_view is None else _unsafe_view(tensor, shape)


def run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` on CPU tensors with oneDNN."""
    if _onednn_linear is None:
        with torch.autocast("cpu", enabled=False):
            return nn.functional.linear(x, weight, bias)
    return _onednn_linear(x, weight, bias, "none", [], "")


def get_backward_pass_id() -> int | None:
    """Return a unique ID of the running backward pass, or None if there is none or it is unknown."""
    return None if _get_graph_task_id is None or (task_id := _get_graph_task_id()) < 0 else task_id


# Names without a public equivalent.

foreach_norm = torch.ops.aten._foreach_norm
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch.ops.aten._foreach_mul_
foreach_div_ = torch.ops.aten._foreach_div_
foreach_zero_ = torch.ops.aten._foreach_zero_
check_finite_and_unscale_ = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_

disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass

_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing.

    In PyTorch 2.11, `torch.compiler.is_exporting` is also true under `torch.compile`.
    """
    if _HAS_EXPORTING_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]
    return torch.compiler.is_exporting()


def get_version(tensor: Tensor) -> int:
    """Return the counter that each in-place op on `tensor` increments."""
    return tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert a one-element `condition` without a host synchronization or a graph break."""
    torch._assert_async(condition, message)


def exclude_from_ddp(model: nn.Module, parameter_names: Iterable[str]) -> None:
    """Make `DistributedDataParallel(model)` neither broadcast nor reduce the named parameters."""
    names = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *parameter_names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def get_next_autograd_sequence_number() -> int:
    """Return the sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def get_running_autograd_sequence_number() -> int | None:
    """Return the sequence number of the node that the backward pass is running, or None outside one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


class ConvertingModule(nn.Module):
    """Base class of a module that controls how `to`, `cuda`, `to_empty` and the like convert its tensors."""

    def convert_tensor(self, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Return the new value of `tensor`, which in any other module would be `convert(tensor)`."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: self.convert_tensor(fn, tensor), recurse)


class WrapperTensor(Tensor):
    """Base class of a tensor subclass that has no storage and computes in `__torch_dispatch__`.

    PyTorch gives such a tensor a null data pointer. This class turns raw accesses to it, which would be
    segmentation faults, into exceptions or into calls to `attach_storage`.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        wrapper = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(wrapper)
        return wrapper

    def untyped_storage(self) -> torch.UntypedStorage:
        """Return a storage of this tensor's size, every read of which raises."""
        # The tensor's actual storage cannot be made to raise, because DDP compares its data pointer.
        storage = Tensor.untyped_storage(
            WrapperTensor.__new__(type(self), self.shape, self.dtype, self.device)
        )
        message = f"a {type(self).__name__} has no storage: use `grad + 0` to get an ordinary tensor"
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
        storage.is_shared = lambda: False  # type: ignore[method-assign]  # The original would abort.
        return storage

    def attach_storage(self) -> None:
        """Give this tensor a storage with its values, before `other.data = self` shares that storage."""
        raise RuntimeError(f"a {type(self).__name__} has no storage, so it cannot be assigned to Tensor.data")

    def _stable_hash_for_caching(self) -> str:
        """Return the key of a traceable subclass in the cache of `torch.compile`."""
        names, metadata = self.__tensor_flatten__()  # type: ignore[attr-defined]
        return repr((self.shape, metadata, self.device, [getattr(self, name).shape for name in names]))


def _check_data_assignment(target: Tensor, source: Tensor) -> bool:
    if isinstance(source, WrapperTensor) and not isinstance(target, WrapperTensor):
        source.attach_storage()
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# `target.data = source` calls no method of `source`. This op is its only dispatcher call, and only
# subclasses and modes reach this dispatch key, so ordinary tensors are unaffected.
_aten_library = torch.library.Library("aten", "IMPL")
_aten_library.impl("_has_compatible_shallow_copy_type", _check_data_assignment, "PythonTLSSnapshot")


def is_inside_autograd_function() -> bool:
    """Return whether the forward pass of an `autograd.Function` is running, or False if that is unknown."""
    # Only that and inference mode disable forward-mode gradients.
    return not (
        _is_forward_grad_enabled is None or _is_forward_grad_enabled() or torch.is_inference_mode_enabled()
    )
