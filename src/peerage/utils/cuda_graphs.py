"""Replaying a function from a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, cuda

# These calls compile the kernels and create the library handles, neither of which can be captured.
EAGER_CALL_COUNT = 2


class GraphedFunction:
    """Calls `function` eagerly `EAGER_CALL_COUNT` times, and from then on replays a CUDA graph of it.

    Each call runs the function's kernels exactly once, so it may update state in place. A replay runs no
    Python: whatever varies between calls must be an input, or a device tensor that is modified in place.
    The inputs' shapes and dtypes must not change.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function, self._device, self._call_count = function, device, 0
        self._stream, self._graph = cuda.Stream(device), cuda.CUDAGraph()
        self._inputs: list[Tensor] = []
        self._output: Tensor | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not self._inputs:
            self._inputs = [torch.empty_like(tensor) for tensor in inputs]
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            if tensor.shape != static_input.shape:  # `copy_` could broadcast it.
                raise ValueError(f"input has shape {list(tensor.shape)}, expected {list(static_input.shape)}")
            static_input.copy_(tensor)
        self._call_count += 1
        with cuda.device(self._device):
            if self._call_count <= EAGER_CALL_COUNT:
                return self._run_eagerly()
            if self._output is None:
                self._output = self._capture()
            self._graph.replay()
        return self._output.clone()  # The next replay overwrites it.

    def _run_eagerly(self) -> Tensor:
        """Run on the capture stream, because cuBLAS allocates a workspace for each stream."""
        current_stream = cuda.current_stream()
        self._stream.wait_stream(current_stream)
        with cuda.stream(self._stream):
            output = self._call_function()
        current_stream.wait_stream(self._stream)
        return output.clone()  # The allocator assumes that `output` is used only on the capture stream.

    def _capture(self) -> Tensor:
        # In the default mode, a CUDA call by any other thread of the process would fail the capture.
        capture = cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
        is_inference, is_grad_enabled = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with (
            _disable_garbage_collection(),
            # A capture creates generator state that all graphs update, also those outside inference mode.
            torch.inference_mode(False),
            capture,
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(is_grad_enabled),
        ):
            return self._call_function()

    def _call_function(self) -> Tensor:
        # A weight in the autocast cache would be stale in a replay, or freed when the caller's autocast ends.
        was_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return self._function(*self._inputs)
        finally:
            torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying another CUDA graph would invalidate a capture that is in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
