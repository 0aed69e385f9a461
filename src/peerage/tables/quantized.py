"""Tables that are quantized to 8 or 4 bits, for inference."""

from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peerage import ops
from peerage.ops.hugepages import prefer_huge_pages
from peerage.ops.packing import PACKINGS, Packing, align_width, pack_rows
from peerage.serialization.tensor_file import StreamedTensor
from peerage.tables.table import Table, get_named_tables, replace_tables

QUANTIZED_TRAINING_ERROR = "a quantized table cannot be trained: train the original, and quantize it again"


class _PackedParameter(nn.Parameter):
    """A parameter whose `requires_grad_` raises an error about quantization instead of one about dtypes."""

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError(QUANTIZED_TRAINING_ERROR)
        return self


def _restore_parameter_class(table: nn.Module, incompatible_keys: Any) -> None:
    table.weight.__class__ = _PackedParameter  # Loading with `assign=True` leaves a plain parameter.


class QuantizedTable(Table):
    """A table whose `weight` holds packed rows. Gradients flow through it to the input."""

    def __init__(self, packed: Tensor, width: int) -> None:
        super().__init__(len(packed), width, device="meta")
        self.weight = _PackedParameter(packed, requires_grad=False)
        self.register_load_state_dict_post_hook(_restore_parameter_class)

    @classmethod
    def empty_like(cls, table: Table, packing: Packing) -> Self:
        """Return an uninitialized quantized table with the shape and device of `table`."""
        packed = table.weight.new_empty(
            table.num_rows, packing.get_row_bytes(table.width), dtype=packing.dtype
        )
        prefer_huge_pages(packed)
        return cls(packed, table.width)

    @property
    def bits(self) -> int:
        return PACKINGS[self.weight.dtype].bits

    def reset_parameters(self) -> None:
        if self.weight.dtype in PACKINGS:
            raise RuntimeError(QUANTIZED_TRAINING_ERROR)

    def _gather(self, op: Any, rows: Tensor, operand: Tensor, trainable: Tensor | None) -> Tensor:
        padding = align_width(self.width) - self.width
        if not padding:
            return op(self.weight, rows, operand, None)
        if op is ops.gather_dot:
            if operand.shape[-1] != self.width:
                raise ValueError(f"x.shape[-1]={operand.shape[-1]} must equal the table's width={self.width}")
            return op(self.weight, rows, F.pad(operand, (0, padding)), None)
        return op(self.weight, rows, operand, None)[..., : self.width].clone(
            memory_format=torch.contiguous_format
        )

    def extra_repr(self) -> str:
        return f"{self.num_rows}, {self.width}, bits={self.bits}"


def quantize[Model: nn.Module](model: Model, bits: int = 8) -> Model:
    """Quantize all tables of `model` in place, for inference, and return `model`.

    The tables can no longer be trained, but gradients still flow through them to the input. Other
    parameters, and the shapes of inputs and outputs, are unchanged.

    ```python
    layer = peerage.quantize(peerage.PEER(64, num_experts=4096), bits=4).eval()
    y = layer(torch.randn(8, 64))  # [8, 64]
    ```

    Args:
        model: A module that contains at least one `Table`. Its tables must be unsharded, unpruned and
            unparametrized, with values that are finite in bfloat16. Shared tables stay shared.
        bits: The number of bits per value, 8 or 4. Each `[num_rows, width]` weight becomes an integer tensor
            of shape `[num_rows, row_bytes]`, with one bf16 scale per 128 columns (8 bits) or 32 (4 bits).
    """
    packing = get_packing(bits)
    names = {table: name for name, table in reversed(get_named_tables(model).items())}

    def quantize_table(table: Table) -> Table:
        if table.is_sharded:
            raise ValueError(
                "a sharded table cannot be quantized: save the model, and quantize it in one process"
            )
        packed_rows = quantize_streamed_table(StreamedTensor.from_tensor(table.weight), packing, names[table])
        quantized = QuantizedTable.empty_like(table, packing)
        packed_rows.copy_to(quantized.weight)
        return quantized

    return replace_tables(model, quantize_table)


def get_packing(bits: int) -> Packing:
    for packing in PACKINGS.values():
        if packing.bits == bits:
            return packing
    raise ValueError(f"{bits=} must be 8 or 4")


def quantize_streamed_table(table: StreamedTensor, packing: Packing, name: str) -> StreamedTensor:
    """Pack `table` lazily. A value that cannot be quantized raises a `ValueError` with `name` and its row."""
    if table.dtype in PACKINGS:
        raise ValueError(
            f"the tables are already quantized to {PACKINGS[table.dtype].bits} bits: "
            "quantize the original model instead"
        )
    num_rows, width = table.shape

    def pack_slices() -> Iterator[Tensor]:
        first_row = 0
        for rows in table.slices:
            # Scales are bf16, so a group dequantizes to finite values only if its inputs are finite in bf16.
            if not rows.is_meta and not (is_finite := rows.bfloat16().isfinite()).all():
                row, column = (~is_finite).nonzero()[0].tolist()
                raise ValueError(
                    f"cannot quantize {name}: row {first_row + row}, column {column} is "
                    f"{rows[row, column].item():g}; values must be finite and within the range of bfloat16"
                )
            yield pack_rows(rows, packing)
            first_row += len(rows)

    return StreamedTensor(packing.dtype, (num_rows, packing.get_row_bytes(width)), pack_slices())
