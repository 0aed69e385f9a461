"""Backend selection: an op runs on its device's default backend, unless `use_backend` overrides it."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, get_args

Backend = Literal["reference", "cpu", "triton"]

# Process-wide, not thread-local, because autograd runs a GPU's backward pass on a separate thread.
_backend_override: Backend | None = None


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Run every op in this process on one backend, regardless of the tensors' device.

    This is a context manager. A call that the backend does not support runs on the reference backend.

    ```python
    layer, x = peerage.PEER(64, num_experts=4096), torch.randn(8, 64)
    with peerage.use_backend("reference"):
        layer(x).sum().backward()
    ```

    Args:
        name: `"reference"` (plain PyTorch), `"cpu"` (Numba kernels) or `"triton"` (GPU kernels).
    """
    global _backend_override
    if name not in get_args(Backend):
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join(get_args(Backend))}")
    _import_backend(name)
    previous, _backend_override = _backend_override, name
    try:
        yield
    finally:
        _backend_override = previous


def get_backend(default: Backend) -> ModuleType:
    """Return the module of the backend that `use_backend` selected, or else that of `default`."""
    return _import_backend(_backend_override or default)


@functools.cache
def _import_backend(name: Backend) -> ModuleType:
    # The import is lazy, because Numba and Triton are slow to import and few processes need both.
    return importlib.import_module(f"peerage.ops.{name}")
