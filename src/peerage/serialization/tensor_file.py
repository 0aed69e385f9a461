"""Safetensors files that may be larger than memory.

The safetensors library validates the files. This module reads and writes them, because the library can
neither write a tensor in slices nor memory-map a file that is larger than the machine's memory.
"""

import json
import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import safetensors
import torch
from torch import Tensor

from peerage.utils.files import write_atomically

_DTYPE_TO_NAME = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_NAME_TO_DTYPE = {name: dtype for dtype, name in _DTYPE_TO_NAME.items()}
_PAGE_BYTES = 4096
_SLICE_ELEMENTS = 1 << 22
_MAP_NORESERVE = 0x4000  # Without it, Linux rejects a private mapping that is larger than memory.


class StreamedTensor(NamedTuple):
    """A tensor that is produced as consecutive slices along dimension 0."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    slices: Iterable[Tensor]

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        slices = torch.atleast_1d(tensor.detach()).split(compute_rows_per_slice(tensor.shape))
        return cls(tensor.dtype, tuple(tensor.shape), slices)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def copy_to(self, target: Tensor, columns: slice = slice(None)) -> None:
        """Copy `columns` of each slice into the corresponding rows of `target`."""
        rows, start = torch.atleast_1d(target.detach()), 0
        for row_slice in self.slices:
            rows[start : start + len(row_slice)] = row_slice[..., columns]
            start += len(row_slice)


def compute_rows_per_slice(shape: tuple[int, ...]) -> int:
    return max(_SLICE_ELEMENTS // max(math.prod(shape[1:]), 1), 1)


def sort_in_file_order(tensors: Mapping[str, StreamedTensor]) -> dict[str, StreamedTensor]:
    """Sort by the alignment of the byte size, descending, which aligns each tensor without padding.

    The safetensors format allows no gaps between tensors.
    """
    return dict(sorted(tensors.items(), key=lambda item: -math.gcd(item[1].nbytes, _PAGE_BYTES)))


def write_tensors(path: Path, tensors: Mapping[str, StreamedTensor], metadata: Mapping[str, str]) -> None:
    """Write `tensors` and `metadata` as a safetensors file, which replaces `path` atomically."""
    tensors = sort_in_file_order(tensors)
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    stop = 0
    for name, tensor in tensors.items():
        start, stop = stop, stop + tensor.nbytes
        if tensor.dtype not in _DTYPE_TO_NAME:
            raise ValueError(f"{path}: {name} has dtype {tensor.dtype}, which safetensors does not support")
        shape = list(tensor.shape)
        if tensor.dtype == torch.float4_e2m1fn_x2:  # The header counts 4-bit values; PyTorch counts pairs.
            shape[-1] *= 2
        header[name] = {"dtype": _DTYPE_TO_NAME[tensor.dtype], "shape": shape, "data_offsets": [start, stop]}
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-(8 + len(header_bytes)) % _PAGE_BYTES)
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
            for tensor in tensors.values():
                for row_slice in tensor.slices:
                    values = row_slice.cpu().resolve_conj().resolve_neg().contiguous()
                    file.write(values.flatten().view(torch.uint8).numpy().data)
    except OSError as error:
        raise OSError(f"{path}: could not be written; any existing file is unchanged ({error})") from error


class TensorFile:
    """A safetensors file whose `tensors` are memory-mapped: pages are read on demand and copied on write."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            try:
                with safetensors.safe_open(path, "numpy") as validated_file:
                    self.metadata: dict[str, str] = validated_file.metadata() or {}
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path}: is corrupt ({error})") from error
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
            if sys.platform == "linux":
                self._mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            else:
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

        header.pop("__metadata__", None)
        self.tensors: dict[str, Tensor] = {}
        for name, entry in header.items():
            if entry["dtype"] not in _NAME_TO_DTYPE:
                raise ValueError(f"{path}: {name} has dtype {entry['dtype']}, which peerage does not support")
            dtype, shape = _NAME_TO_DTYPE[entry["dtype"]], entry["shape"]
            if dtype == torch.float4_e2m1fn_x2:
                if shape[-1] % 2:
                    raise ValueError(
                        f"{path}: {name} is F4 of shape {shape}; the last dimension must be even"
                    )
                shape[-1] //= 2
            if element_count := math.prod(shape):
                offset = data_start + entry["data_offsets"][0]
                self.tensors[name] = torch.frombuffer(
                    self._mapping, dtype=dtype, count=element_count, offset=offset
                ).view(shape)
            else:
                self.tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")

    def stream_tensor(self, name: str) -> StreamedTensor:
        """Return the tensor `name` for one sequential read.

        The file's mapped pages are released after each slice, which discards any writes to them.
        """
        streamed = StreamedTensor.from_tensor(self.tensors[name])
        return streamed._replace(slices=self._iterate_and_release_pages(streamed.slices))

    def _iterate_and_release_pages(self, slices: Iterable[Tensor]) -> Iterator[Tensor]:
        for row_slice in slices:
            yield row_slice
            if sys.platform == "linux":
                self._mapping.madvise(mmap.MADV_DONTNEED)
