"""The dtype rules that all backends and layers share."""

import torch
from torch import Tensor


def get_accumulation_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtypes` are summed: fp64 if any is fp64, otherwise fp32."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def get_activation_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which `nn.Linear` would compute with `x`, given the autocast state."""
    device_type = x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return x.dtype
    is_eligible = x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(device_type) if is_eligible else x.dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype)`. A no-op skips the argument parsing of `to`, which is measurable in decoding."""
    return x if x.dtype == dtype else x.to(dtype)
