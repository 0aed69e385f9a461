"""Data files, which may be compressed or be members of a ZIP archive."""

import functools
import gzip
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from peerage.utils.extras import import_extra

type FileFormat = Literal["text", "json", "csv", "unquoted-tsv", "parquet", "arrow", "tokens", "zip"]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_MAX_ZSTD_WINDOW_LOG = 31  # Large corpora are compressed with `zstd --long=31`.


@dataclass(frozen=True)
class DataFile:
    path: Path
    member: str | None = None  # The name within the ZIP archive at `path`.
    format: FileFormat | None = None  # None until it is detected, or if it is unknown.

    @functools.cached_property
    def location(self) -> Path:
        return self.path if self.member is None else self.path / self.member.lstrip("/")

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(self.location.suffix.lower())

    @property
    def suffix(self) -> str:
        """The lowercase suffix that identifies the format: `.jsonl` for `a.JSONL.00001.gz`."""
        name = self.location.stem if self.compression else self.location.name
        return Path(_SHARD_NUMBER.sub("", name.lower())).suffix

    @functools.cached_property
    def size(self) -> int:
        """The size in bytes, after extraction from the archive and before any other decompression."""
        if self.member is None:
            return self.path.stat().st_size
        return _open_archive(self.path).getinfo(self.member).file_size

    @property
    def identity(self) -> tuple[Path, str | None]:
        """A value that is equal for all paths to the same file."""
        return self.path.resolve(), self.member

    def __str__(self) -> str:
        return str(self.location)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the decompressed content. A decompression error in the block becomes a `ValueError`."""
        with ExitStack() as stack:
            if self.member is None:
                stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            else:
                # `zipfile` raises `RuntimeError` for encryption and for unknown compression methods.
                with _report_corruption(self, "ZIP", RuntimeError, zipfile.BadZipFile):
                    stream = stack.enter_context(_open_archive(self.path).open(self.member))
                stack.enter_context(_report_corruption(self, "ZIP", zipfile.BadZipFile, zlib.error))
            if self.compression:
                stream, error_type = self._decompress(stream)
                stack.enter_context(stream)
                stack.enter_context(_report_corruption(self, self.compression, error_type))
            yield stream

    def _decompress(self, stream: IO[bytes]) -> tuple[Any, type[Exception]]:
        """Return a decompressing stream and its error type. Python can be built without these modules."""
        if self.compression == "gzip":
            return gzip.open(stream), zlib.error
        if self.compression == "bzip2":
            import bz2

            return bz2.open(stream), OSError
        if self.compression == "xz":
            import lzma

            return lzma.open(stream), lzma.LZMAError
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            zstd = import_extra("backports.zstd", "zstd", f"{self}: reading Zstandard")
        options = {zstd.DecompressionParameter.window_log_max.value: _MAX_ZSTD_WINDOW_LOG}
        return zstd.open(stream, options=options), zstd.ZstdError


def list_archive_members(path: Path) -> list[DataFile]:
    """Return the nonempty files of a ZIP archive, in the order of a sorted directory traversal."""
    with _report_corruption(DataFile(path), "ZIP", zipfile.BadZipFile):
        members = [DataFile(path, info.filename) for info in _open_archive(path).infolist() if info.file_size]
    return sorted(members, key=lambda member: member.location)


def _open_archive(path: Path) -> zipfile.ZipFile:
    status = path.stat()
    return _open_cached_archive(path.resolve(), status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=1)
def _open_cached_archive(path: Path, *cache_key: int) -> zipfile.ZipFile:
    """Parsing the archive's index for each member would take quadratic time."""
    return zipfile.ZipFile(path)


@contextmanager
def _report_corruption(file: DataFile, format_name: str, *error_types: type[Exception]) -> Iterator[None]:
    error_types += EOFError, OSError
    try:
        yield
    except error_types as error:
        raise ValueError(f"{file}: truncated or invalid {format_name} file ({error})") from error
