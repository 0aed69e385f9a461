"""Files of token ids, as nanoGPT and llm.c write them. They are read in place, one window at a time."""

import bisect
import copy
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from peerage.data.files import DataFile
from peerage.data.sources import DataSources
from peerage.data.tokenizer import Tokenizer

# The header of llm.c is 256 int32 values: a magic number, a version and the token count.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_RAW_DTYPES = "<u8", "<u4", "<u2"
# Reading only a sample of each shard makes the startup time independent of the shard's size.
_SAMPLE_SPAN_COUNT, _SAMPLE_SPAN_BYTES = 16, 1 << 14


class _Shard(NamedTuple):
    path: Path
    offset: int  # The size of the header in bytes.
    byte_count: int
    dtype: np.dtype[Any] | None  # None for a file without a header.

    def read_sample(self) -> bytes:
        """Return evenly spaced spans that include the first and last bytes, or all of a small shard."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if self.byte_count <= _SAMPLE_SPAN_COUNT * _SAMPLE_SPAN_BYTES:
                return file.read(self.byte_count)
            spans = []
            for start in np.linspace(
                0, self.byte_count - _SAMPLE_SPAN_BYTES, _SAMPLE_SPAN_COUNT, dtype=np.int64
            ):
                file.seek(self.offset + int(start) // 8 * 8)  # A span must start at a token of any dtype.
                spans.append(file.read(_SAMPLE_SPAN_BYTES))
            return b"".join(spans)


class TokenShards:
    """A dataset of token ids. The constructor reads only the headers and a sample of each file."""

    def __init__(self, sources: DataSources) -> None:
        self.sources, self.name = sources, sources.name
        files = [file for file in sources.sources if isinstance(file, DataFile) and file.format == "tokens"]
        if len(files) < len(sources.sources):
            text_source = next(source for source in sources.sources if source.format != "tokens")
            raise ValueError(
                f"{self.name}: token shards ({files[0]}) cannot be mixed with text ({text_source})"
            )
        self._shards = [_read_header(file) for file in files]
        digest = hashlib.sha256(b"tokens")
        for shard in self._shards:
            digest.update(shard.byte_count.to_bytes(8) + shard.read_sample())
        self.fingerprint = digest.hexdigest()

    def describe(self) -> str:
        return self.sources.describe(f"{sum(shard.byte_count for shard in self._shards):,} bytes of tokens")

    def open_array(self, tokenizer: Tokenizer) -> "ShardArray":
        """Return the ids, after checking a sample of each shard against the vocabulary of `tokenizer`."""
        shards = []
        for shard in self._shards:
            sample = shard.read_sample()
            dtype = _infer_dtype(shard, sample, tokenizer.vocab_size) if shard.dtype is None else shard.dtype
            _check_ids(shard.path, np.frombuffer(sample, dtype), tokenizer.vocab_size)
            shards.append(shard._replace(dtype=dtype))
        ids = ShardArray(shards, tokenizer)
        if len(ids) < 2:
            raise ValueError(f"{self.name}: has {len(ids)} token(s), but at least 2 are required")
        return ids


class ShardArray:
    """The concatenated ids of shards. A slice reads and validates only its own part of the files.

    The document separator of the shards, such as `<|endoftext|>`, is replaced with `tokenizer.eos_token_id`.
    """

    def __init__(self, shards: Sequence[_Shard], tokenizer: Tokenizer) -> None:
        self._shards, self._separator_ids = shards, tokenizer.find_separator_ids()
        self._vocab_size, self._eos_token_id = tokenizer.vocab_size, tokenizer.eos_token_id
        lengths = (shard.byte_count // np.dtype(shard.dtype).itemsize for shard in shards)
        self._starts = [0, *itertools.accumulate(lengths)]
        self._length = self._starts[-1]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Any:
        positions = range(self._length)[index]
        if isinstance(positions, int):
            return self._read_ids(positions, positions + 1)[0]
        if positions.step != 1:
            raise IndexError(f"the step of a slice must be 1, not {positions.step}")
        return self._read_ids(positions.start, positions.stop)

    def _read_ids(self, start: int, stop: int) -> NDArray[np.uint32]:
        ids, position = np.empty(max(stop - start, 0), np.uint32), start
        while position < stop:
            index = bisect.bisect_right(self._starts, position) - 1
            shard, count = self._shards[index], min(stop, self._starts[index + 1]) - position
            offset = shard.offset + (position - self._starts[index]) * np.dtype(shard.dtype).itemsize
            part = np.fromfile(shard.path, shard.dtype, count, offset=offset)
            if len(part) < count:
                raise ValueError(f"{shard.path}: the file was truncated while it was in use")
            _check_ids(shard.path, part, self._vocab_size)
            ids[position - start :][:count] = part
            position += count
        for separator_id in self._separator_ids:
            ids[ids == separator_id] = self._eos_token_id
        return ids

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def truncate(self, length: int) -> Self:
        """Return a view of the first `length` ids."""
        view = copy.copy(self)
        view._length = min(length, self._length)
        return view


def _read_header(file: DataFile) -> _Shard:
    if file.compression or file.member:
        raise ValueError(f"{file}: token shards are read in place, so decompress the file first")
    path, size = file.path, file.path.stat().st_size
    if file.suffix == ".npy":
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path}: not a readable .npy array ({error})") from error
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            order = "C" if array.flags.c_contiguous else "Fortran"
            raise ValueError(f"{path}: expected integers in C order, not {array.dtype} in {order} order")
        return _Shard(path, array.offset, array.nbytes, array.dtype)
    header = np.fromfile(path, "<i4", count=3).tolist()
    if len(header) < 3 or header[0] not in _LLMC_DTYPES:
        return _Shard(path, 0, size, None)
    dtype, token_count = np.dtype(_LLMC_DTYPES[header[0]]), header[2]
    if size != (expected_size := _LLMC_HEADER_BYTES + token_count * dtype.itemsize):
        raise ValueError(
            f"{path}: has {size:,} bytes, "
            f"but its header declares {token_count:,} tokens ({expected_size:,} bytes)"
        )
    return _Shard(path, _LLMC_HEADER_BYTES, size - _LLMC_HEADER_BYTES, dtype)


def _infer_dtype(shard: _Shard, sample: bytes, vocab_size: int) -> np.dtype[Any]:
    """Return the widest dtype in which `sample` is within the vocabulary, or else the narrowest possible one.

    Two ids that are read as one wider integer exceed the vocabulary, unless the second is 0.
    """
    # The EOS token, the last of `vocab_size`, need not occur in the file.
    dtypes = [dtype for dtype in map(np.dtype, _RAW_DTYPES) if vocab_size - 1 <= 256**dtype.itemsize]
    if shard.byte_count % dtypes[-1].itemsize:
        raise ValueError(
            f"{shard.path}: has {shard.byte_count:,} bytes, which is no array of {dtypes[-1]} ids"
        )
    for dtype in dtypes[:-1]:
        if shard.byte_count % dtype.itemsize == 0 and np.frombuffer(sample, dtype).max() < vocab_size:
            return dtype
    return dtypes[-1]


def _check_ids(path: Path, ids: NDArray[Any], vocab_size: int) -> None:
    if len(ids) and ((token_id := int(ids.max())) >= vocab_size or (token_id := int(ids.min())) < 0):
        raise ValueError(
            f"{path}: token id {token_id} is outside the tokenizer's range, 0 to {vocab_size - 1}; "
            f"use the tokenizer that wrote the file"
        )
