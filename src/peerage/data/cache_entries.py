"""The files of the token cache. Each is built once, under a lock, and verified when it is opened."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from peerage.utils.files import write_atomically, write_text_atomically

logger = logging.getLogger(__name__)

_CACHE_VERSION = 1
_CACHE_ADVICE = "set PEERAGE_CACHE to a writable directory"


def get_cache_directory() -> Path:
    """Return `$PEERAGE_CACHE`, or by default `peerage` in the user's cache directory."""
    if directory := os.environ.get("PEERAGE_CACHE"):
        return Path(directory)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "peerage")
    except RuntimeError as error:
        raise OSError(f"no home directory for the token cache: {_CACHE_ADVICE}") from error


def get_entry_path(prefix: str, *cache_key: Any) -> Path:
    digest = hashlib.sha256(json.dumps([_CACHE_VERSION, *cache_key]).encode()).hexdigest()
    return get_cache_directory() / f"{prefix}-{digest[:32]}"


def ensure_entry(path: Path, write_entry: Callable[[BinaryIO], object]) -> None:
    """Build the cache entry at `path` with `write_entry`, unless it exists and matches its checksum."""
    if matches_checksum(path):  # Reading takes no lock, so a read-only cache works.
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # The tokens reveal the user's text.
        with _acquire_lock(path.with_suffix(".lock")):
            if not matches_checksum(path):  # Another process may have built it in the meantime.
                with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                    write_entry(file)
                write_text_atomically(path.with_suffix(".sha256"), _compute_checksum(path))
    except OSError as error:
        raise OSError(f"cannot write the token cache in {path.parent} ({error}): {_CACHE_ADVICE}") from error


def _acquire_lock(path: Path) -> AbstractContextManager[Any]:
    lock = FileLock(path)
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another process to tokenize the data")
        return lock.acquire()


def matches_checksum(path: Path) -> bool:
    try:
        return path.with_suffix(".sha256").read_bytes() == _compute_checksum(path).encode()
    except OSError:
        return False


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
