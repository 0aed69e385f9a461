"""Registration of contracts with `torch.library`, and dispatch of calls to a backend."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from peerage.ops import backends, reference
from peerage.utils import torch_compat

type RowGetter = Callable[..., tuple[Tensor, int]]

library = torch.library.Library("peerage", "DEF")

_DEVICE_BACKENDS: dict[str, backends.Backend] = {
    "CPU": "cpu",
    "CUDA": "triton" if importlib.util.find_spec("triton") else "reference",  # Windows has no Triton.
    "CompositeExplicitAutograd": "reference",
}

# Each differentiable op as an `autograd.Function`, which saves a second dispatch in eager mode.
_autograd_functions: dict[str, Callable[..., Any]] = {}


def register_op[**P, R](
    get_rows: RowGetter | None = None, mutates_args: Sequence[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a contract as an op. `get_rows(*args)` returns `(rows, num_rows)` for the bounds check."""

    def register(contract: Callable[P, R]) -> Callable[P, R]:
        name = contract.__name__
        library.define(name + torch.library.infer_schema(contract, mutates_args=mutates_args))
        for dispatch_key, default in _DEVICE_BACKENDS.items():
            library.impl(name, _create_implementation(contract, get_rows, default), dispatch_key)
        torch.library.register_fake(f"peerage::{name}", contract, lib=library)
        return create_op_wrapper(name)

    return register


def create_op_wrapper(name: str) -> Callable[..., Any]:
    """Return a function that calls the registered op `name` with minimal dispatch overhead."""
    registered = getattr(torch.ops.peerage, name).default

    def call_op(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return registered(*args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        # A custom op would silently drop the tangent.
        if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError("peerage does not support forward-mode differentiation")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            if torch_compat.may_have_transform():
                return registered(*args)
            return _autograd_functions.get(name, registered)(*args)
        # The op's autograd kernel runs in Python, and in decoding costs as much as the gather itself.
        with torch_compat.skip_autograd_dispatch():
            return registered(*args)

    return call_op


def register_backward(name: str, setup_context: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Make the op `name` differentiable. The arguments are as in `torch.library.register_autograd`."""
    torch.library.register_autograd(f"peerage::{name}", backward, setup_context=setup_context, lib=library)
    call_op = create_op_wrapper(name)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = call_op(*inputs)
        setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    _autograd_functions[name] = function.apply


def _create_implementation(
    contract: Callable[..., Any], get_rows: RowGetter | None, default: backends.Backend
) -> Callable[..., Any]:
    name = contract.__name__

    def run_op(*args: Any) -> Any:
        result = contract(*args)
        backend = backends.get_backend(default)
        if not backend.supports_call(name, *args):
            backend = reference
        if get_rows is not None:
            _check_row_bounds(backend, *get_rows(*args))
        outputs = () if result is None else result if type(result) is tuple else (result,)
        if not outputs or outputs[0].numel():
            getattr(backend, name)(*outputs, *args)
        return result

    return run_op


def _check_row_bounds(backend: Any, rows: Tensor, num_rows: int) -> None:
    # On a GPU, the Triton kernels check each index that they load.
    if rows.numel() == 0 or (rows.is_cuda and backend is not reference):
        return
    min_index, max_index = backend.compute_min_max(rows)
    if rows.is_cuda:  # Reading the bounds on the host would synchronize with the device.
        torch_compat.assert_on_device(
            (min_index >= -1) & (max_index < num_rows), "a row index is out of range"
        )
    elif (index := int(min_index)) < -1 or (index := int(max_index)) >= num_rows:
        raise IndexError(
            f"row index {index} is out of range for a table of {num_rows} rows (-1 means no row)"
        )
