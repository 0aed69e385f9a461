"""Device support, kernel launch and block sizes."""

import functools
from typing import Any

import torch
import triton

# Set by TRITON_INTERPRET=1, which runs kernels in NumPy on host tensors.
IS_INTERPRETED: bool = triton.knobs.runtime.interpret


@functools.cache
def supports_device(device: torch.device) -> bool:
    if device.type != "cuda":
        return IS_INTERPRETED and device.type == "cpu"
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def has_warpgroup_mma() -> bool:
    """Return whether the current device is a Hopper GPU. The interpreter follows the same code path."""
    return IS_INTERPRETED or triton.runtime.driver.active.get_current_target().arch // 10 == 9


def launch_kernel(kernel: Any, num_programs: int, *args: Any, **constants: Any) -> None:
    """Launch `num_programs` instances of `kernel` on the device of `args[0]`, even if it is not current."""
    if num_programs:
        with torch.cuda.device_of(args[0]):
            kernel[(num_programs,)](*args, **constants)


def get_block_size(size: int, minimum: int, maximum: int) -> int:
    """Return the smallest power of two that is at least `size`, clamped to `[minimum, maximum]`."""
    return min(max(1 << max(size - 1, 0).bit_length(), minimum), maximum)
