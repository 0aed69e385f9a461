"""Compilation, disk caching and multithreaded launch of Numba kernels, and tensor-to-array conversion."""

import functools
import hashlib
import multiprocessing
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from peerage.ops import packing

type Array = NDArray[Any]

# Sums may be reordered and fused, so that they vectorize. NaN and infinity semantics are preserved.
_JIT_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
jit_helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_JIT_OPTIONS)

_NUMPY_TYPESTRS = {
    torch.float64: "f8",
    torch.float32: "f4",
    torch.float16: "f2",
    torch.bfloat16: "i2",
    torch.int64: "i8",
    torch.int8: "i1",
    torch.uint8: "u1",
}

# Below this many multiply-adds, waking a thread costs more than it saves.
_MIN_PARALLEL_MULTIPLY_ADDS = 1 << 15

# Numba's disk cache is invalidated only by the file that defines a function, not by the files of its helpers.
_SOURCE_PATHS = [*sorted(Path(__file__).parent.glob("*.py")), Path(packing.__file__)]
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_PATHS)).hexdigest()[:12]

# Numba's fallback thread pool aborts the process if two threads enter it at once.
_thread_pool_lock = threading.Lock()


def _jit_with_cache(function: Callable[..., Any], *, parallel: bool) -> Callable[..., Any]:
    """Compile `function` on its first call, and cache it on disk if Numba finds a writable directory."""
    jit = functools.partial(numba.njit, function, parallel=parallel, nogil=True, **_JIT_OPTIONS)
    try:
        return jit(cache=True)
    except RuntimeError:  # None of NUMBA_CACHE_DIR, __pycache__ and the user's cache directory is writable.
        return jit(cache=False)


jit_serial = functools.partial(_jit_with_cache, parallel=False)  # Only for functions that call no helper.


def _start_thread_pool() -> int:
    """Start Numba's thread pool and return its size.

    Starting it can change PyTorch's thread count and the multiprocessing start method, so both are restored.
    """
    torch_threads, start_method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    numba_threads = numba.get_num_threads()
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    multiprocessing.set_start_method(start_method, force=True)
    return numba_threads


_MAX_THREADS = _start_thread_pool()


def _run_on_threads(num_threads: int, *args: Any) -> None:
    """Run `_body` once per thread. This is the template of an entry point: `jit_kernel` binds `_body`."""
    if num_threads == 1:
        _body(0, 1, *args)  # type: ignore[name-defined]  # noqa: F821
    else:
        for thread_index in prange(num_threads):
            _body(np.int64(thread_index), num_threads, *args)  # type: ignore[name-defined]  # noqa: F821


def jit_kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Compile `body(thread_index, num_threads, *args)` into `launch_kernel(*args, multiply_adds=...)`.

    A launch calls `body` once for each thread index, on up to `torch.get_num_threads()` threads. The result
    must not depend on `num_threads`. A single-threaded launch bypasses the thread pool, which prevents a
    deadlock in a forked `DataLoader` worker.
    """
    # A closure over `body` would be simpler, but it would never hit Numba's disk cache.
    entry_point = types.FunctionType(_run_on_threads.__code__, {**globals(), "_body": jit_helper(body)})
    entry_point.__qualname__ = f"{body.__name__}_{_SOURCE_DIGEST}"
    compiled = _jit_with_cache(entry_point, parallel=True)

    def launch_kernel(*args: Any, multiply_adds: int) -> None:
        num_threads = (
            1 if multiply_adds < _MIN_PARALLEL_MULTIPLY_ADDS else min(torch.get_num_threads(), _MAX_THREADS)
        )
        if num_threads == 1:
            compiled(1, *args)
            return
        with _thread_pool_lock:
            numba.set_num_threads(num_threads)
            compiled(num_threads, *args)

    return launch_kernel


@jit_helper
def partition_range(num_items: int, thread_index: int, num_threads: int) -> tuple[int, int]:
    """Return the start and stop of the part of `range(num_items)` that is assigned to `thread_index`."""
    return num_items * thread_index // num_threads, num_items * (thread_index + 1) // num_threads


@jit_helper
def allocate_aligned(num_rows: int, width: int) -> Array:
    """Return an uninitialized fp32 `[num_rows, width]` array that is aligned to a cache line."""
    buffer = np.empty(num_rows * width + 16, np.float32)
    offset = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[offset : offset + num_rows * width].reshape(num_rows, width)


def as_array(tensor: Tensor) -> Array:
    """Return `tensor` as an array, sharing memory if it is contiguous. NumPy lacks bf16, so it is int16."""
    return np.asarray(_TensorArrayInterface(tensor.resolve_neg().contiguous()))


def as_float32_array(tensor: Tensor) -> Array:
    """Return `tensor` as an fp32 array. Activations are small, and upcasting avoids one kernel per dtype."""
    return as_array(tensor.float())


class _TensorArrayInterface:
    """Exposes a tensor's memory to NumPy.

    `Tensor.numpy` would make the storage permanently non-resizable, and FSDP2 resizes it.
    """

    __slots__ = "__array_interface__", "_owner"

    def __init__(self, tensor: Tensor) -> None:
        self._owner, data, typestr = tensor, (tensor.data_ptr(), False), _NUMPY_TYPESTRS[tensor.dtype]
        self.__array_interface__ = {"data": data, "shape": tensor.shape, "typestr": typestr, "version": 3}
