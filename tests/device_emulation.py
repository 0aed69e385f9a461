"""An accelerator that is emulated on the CPU. It rejects operands on mixed devices, and counts transfers."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from peerage.models import sampling

# Autograd accepts this device type without a driver or a process-wide registration.
DEVICE = torch.device("lazy", 0)

aten = torch.ops.aten
_COPY_OPS = aten._to_copy.default, aten.copy_.default
_INDEXING_OPS = aten.index.Tensor, aten.index_put_.default  # CUDA accepts their indices from the CPU.


class _DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, storage):
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                storage.shape,
                storage.stride(),
                storage.storage_offset(),
                dtype=storage.dtype,
                device=DEVICE,
            )
        tensor.host_storage = storage
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise RuntimeError(f"{op} was called outside emulate_device")

    def numpy(self, *, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    def tolist(self):
        return self.cpu().tolist()


class _DeviceMode(TorchDispatchMode):
    transferred_bytes = 0

    def __init__(self):
        super().__init__()
        self.shapes = set()  # The shapes of all tensors that were created on the device.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        has_device_input = any(isinstance(tensor, _DeviceTensor) for tensor in tensors)
        has_host_input = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
        target = kwargs.get("device")
        has_device_output = has_device_input if target is None else target.type == DEVICE.type
        if not has_device_input and not has_device_output:
            return op(*args, **kwargs)
        if op in _COPY_OPS:
            target = args[0].device if op is aten.copy_.default else target or DEVICE
            self.transferred_bytes += tensors[-1].nbytes * (tensors[-1].device.type != target.type)
        elif has_device_input and has_host_input and not (op in _INDEXING_OPS and args[0].device == DEVICE):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
        if has_device_output and "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        host_args, host_kwargs = tree_map_only(_DeviceTensor, lambda x: x.host_storage, (args, kwargs))
        result = op(*host_args, **host_kwargs)
        if op._schema.is_mutable and isinstance(result, torch.Tensor):
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, self._wrap_tensor, result) if has_device_output else result

    def _wrap_tensor(self, storage):
        self.shapes.add(tuple(storage.shape))
        return _DeviceTensor(storage)


class _LiteralMode(TorchFunctionMode):
    """`torch.tensor` bypasses dispatch modes when it moves its result to a device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return function(*args, **kwargs)


class _TorchWithHostGenerator:
    def __getattr__(self, name):
        return (lambda device: torch.Generator()) if name == "Generator" else getattr(torch, name)


@contextmanager
def emulate_device():
    """Make `DEVICE` usable, and yield an object with its `transferred_bytes` and tensor `shapes`."""
    is_autocast_enabled, autocast = torch.is_autocast_enabled, torch.autocast
    with pytest.MonkeyPatch.context() as patch, _DeviceMode() as mode, _LiteralMode():
        patch.setattr(torch, "is_autocast_enabled", lambda *_: is_autocast_enabled("cpu"))
        patch.setattr(
            torch, "autocast", lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs)
        )
        patch.setattr(torch, DEVICE.type, SimpleNamespace(), raising=False)  # For activation checkpointing.
        patch.setattr(sampling, "torch", _TorchWithHostGenerator())
        yield mode
