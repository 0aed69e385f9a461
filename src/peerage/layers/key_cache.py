"""Caching a router's prepared keys between calls without gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from peerage.layers.modules import is_cpu_parameter
from peerage.ops import get_accumulation_dtype
from peerage.ops.fused import can_bypass_dispatcher, compute_checksum


class KeyCache:
    """Caches the normalized fp32 keys. For one decoded token, preparing them costs more than scoring them."""

    def __init__(self) -> None:
        self._entry: tuple[tuple[torch.dtype, bytes], Tensor] | None = None

    def get(self, keys: Tensor, normalize: Callable[[Tensor], Tensor] | None) -> Tensor:
        """Return `normalize(keys)` in at least fp32. Without `normalize`, only cached keys are upcast."""
        if normalize is None and keys.element_size() >= 4:
            return keys
        if not (can_bypass_dispatcher(keys) and is_cpu_parameter(keys)):  # Autograd or a tracer records this.
            return keys if normalize is None else normalize(_upcast(keys))
        # A write through `.data` does not change the version counter, so only a checksum detects it.
        fingerprint = keys.dtype, compute_checksum(keys)
        if (entry := self._entry) is None or entry[0] != fingerprint:
            entry = self._entry = fingerprint, normalize(_upcast(keys)) if normalize else _upcast(keys)
        return entry[1]


def _upcast(keys: Tensor) -> Tensor:
    return keys.to(get_accumulation_dtype(keys.dtype))
