"""Atomic file writes: a crash leaves the old file or the new file, never a partial one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Concurrent writers are unsafe."""
    # A separate directory also contains any temporary files that a library leaves if the process is killed.
    temporary_directory = path.with_name(f"{path.name}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir()
    temporary_path = temporary_directory / path.name
    try:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        yield temporary_path
        temporary_path.chmod(default_mode)
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_text_atomically(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
