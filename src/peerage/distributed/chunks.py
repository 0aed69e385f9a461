"""Padding that makes a sharded `ChunkedPEER` run the same number of chunks on every rank."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peerage.distributed.layout import ShardLayout
from peerage.layers import ChunkedPEER
from peerage.layers.inputs import to_boolean_mask


class SequencePaddingHooks:
    """Hooks that pad each rank's sequence to the longest, because every chunk runs collective operations."""

    def __init__(self, layer: ChunkedPEER, layout: ShardLayout) -> None:
        self._layout, self._length = layout, 0
        layer.register_forward_pre_hook(self._pad_input, with_kwargs=True)
        layer.register_forward_hook(self._crop_output)

    def _pad_input(self, layer: ChunkedPEER, args: Any, kwargs: Any) -> Any:
        kwargs = dict(zip(("x", "train_mem_mask"), args, strict=False)) | kwargs
        x = kwargs["x"]
        if x.dim() < 2:
            return None
        self._length = x.shape[-2]
        group_max_length = max(self._layout.shards.all_gather_int(self._length))
        padding = max(self._layout.replicas.all_gather_int(group_max_length)) - self._length
        if not padding:
            return None
        mask = to_boolean_mask("mask", kwargs.get("mask"), x.shape[:-1], x.device)
        mask = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
        return (), kwargs | {"x": F.pad(x, (0, 0, 0, padding)), "mask": F.pad(mask, (0, padding))}

    def _crop_output(self, layer: ChunkedPEER, args: Any, y: Tensor) -> Tensor:
        return y if y.dim() < 2 or y.shape[-2] == self._length else y[..., : self._length, :].clone()
