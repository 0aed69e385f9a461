"""The storage format of 8-bit and 4-bit quantized tables, which the gather ops read directly.

A packed row stores its signed integer codes, followed by one bf16 scale per group of columns, so that reading
a row is one contiguous memory or disk access. A value is its code times its group's scale. The width is
padded to a multiple of `ALIGNMENT`.

- `torch.int8` stores one code per byte, in groups of 128.
- `torch.uint8` stores groups of 32 codes in 16 bytes: byte `j` has column `j` in its low nibble and column
  `j + 16` in its high nibble.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 32
SCALE_BYTES = 2


class Packing(NamedTuple):
    """A quantization format: the bits per code, the columns per scale, and the storage dtype."""

    bits: int
    group_size: int
    dtype: torch.dtype

    def get_row_bytes(self, width: int) -> int:
        return align_width(width) * self.bits // 8 + -(-width // self.group_size) * SCALE_BYTES

    def get_width(self, row_bytes: int) -> int:
        group_count = -(-row_bytes // self.get_row_bytes(self.group_size))
        return (row_bytes - group_count * SCALE_BYTES) * 8 // self.bits


INT8, INT4 = Packing(8, 128, torch.int8), Packing(4, 32, torch.uint8)
PACKINGS = {packing.dtype: packing for packing in (INT8, INT4)}


def align_width(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT


def get_table_width(table: Tensor) -> int:
    """Return the number of values per row of `table`, which may be packed."""
    packing = PACKINGS.get(table.dtype)
    return table.shape[-1] if packing is None else packing.get_width(table.shape[-1])


def pack_rows(rows: Tensor, packing: Packing) -> Tensor:
    """Quantize `[num_rows, width]` floats to `[num_rows, row_bytes]`. The padding columns are zero."""
    width, min_code = rows.shape[1], -(1 << packing.bits - 1)
    groups = F.pad(rows.float(), (0, -width % packing.group_size)).unflatten(1, (-1, packing.group_size))
    # There is one more negative code than positive, so `min_code` encodes the value of largest magnitude.
    minimum, maximum = groups.amin(dim=2, keepdim=True), groups.amax(dim=2, keepdim=True)
    scales = (minimum.where(-minimum > maximum, maximum) / min_code).bfloat16()
    codes = (
        (groups / scales.float().where(scales != 0, 1))
        .round_()
        .clamp_(min_code, -min_code - 1)
        .to(torch.int8)
    )
    if packing is INT4:
        codes = codes[..., :16] & 0xF | codes[..., 16:] << 4
    codes = codes.flatten(1)[:, : align_width(width) * packing.bits // 8]
    return torch.cat([codes, scales.view(torch.int8).flatten(1)], dim=1).view(packing.dtype)


def unpack_rows(rows: Tensor) -> Tensor:
    """Dequantize packed rows, `[..., row_bytes]`, to fp32."""
    packing, width = PACKINGS[rows.dtype], get_table_width(rows)
    codes, scales = rows.view(torch.int8).tensor_split([width * packing.bits // 8], dim=-1)
    if packing is INT4:
        codes = codes.unflatten(-1, (-1, 16))
        codes = torch.cat([codes << 4 >> 4, codes >> 4], dim=-1).flatten(-2)
    scales = scales.contiguous().view(torch.bfloat16).float()
    return codes * scales.repeat_interleave(packing.group_size, dim=-1)[..., :width]
