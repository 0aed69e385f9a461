"""Device selection, autocast and memory measurement."""

import ctypes
import platform
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Parameters of `mallopt`, from glibc's malloc.h.

# The vendors' peak bf16 TFLOP/s without sparsity. The first pattern that matches the device's name applies.
_PEAK_TFLOPS = {
    r"H[12]00 NVL": 835.0,
    r"H100 PCIe": 756.0,
    r"G?H[12]00|H800": 989.0,
    r"GB200": 2500.0,
    r"B200": 2250.0,
    r"A[18]00": 312.0,
    r"L40S": 362.0,
    r"L4": 121.0,
    r"RTX 5090$": 209.5,
    r"RTX 4090$": 165.2,
    r"RTX 3090$": 71.0,
    r"MI3(00|25)X": 1307.0,
}


def select_device(name: str) -> torch.device:
    """Return the device `name`, or raise if it is unavailable. "auto" selects CUDA if available, else CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros((), device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"--device {name} is not available on this machine ({reason})") from error
    return device


def create_autocast_context(device: torch.device, precision: str = "auto") -> AbstractContextManager[Any]:
    """Return a bf16 autocast context if `precision` is "bf16", or "auto" on a GPU with native bf16."""
    has_native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    use_bf16 = precision == "bf16" or (precision == "auto" and has_native_bf16)
    return torch.autocast(device.type, torch.bfloat16) if use_bf16 else nullcontext()


def get_peak_tflops(device: torch.device) -> float | None:
    """Return the peak bf16 TFLOP/s of `device`, or None unless it is a whole GPU of a known model."""
    if device.type != "cuda" or "MIG" in (name := torch.cuda.get_device_name(device)):
        return None
    return next(
        (peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(rf"\b({pattern})\b", name)), None
    )


def get_free_memory(device: torch.device) -> int:
    """Return the bytes available on `device`. On the CPU, this is at most the cgroup's memory limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = (Path(path).read_text().strip() for path in _CGROUP_LIMIT_PATHS if Path(path).exists())
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def retain_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the OS, which causes page faults in the next.

    This affects the entire process, so only the command-line entry points call it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def get_peak_memory(device: torch.device) -> int:
    """Return the peak memory usage of this process on `device`, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_device(device: torch.device) -> str:
    """Return the hardware and the PyTorch version, for logs and benchmark results."""
    name = str(device)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        thread_count, capability = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
        name = f"{thread_count} {platform.machine()} core{'s' * (thread_count > 1)} ({capability})"
    return f"{name}, PyTorch {torch.__version__.partition('+')[0]}"
