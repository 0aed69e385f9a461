"""The output directories of the commands. Training run directories are defined in `training_run`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

ADAPTER_CONFIG_NAME = "adapter_config.json"


class OutputDirectory:
    """A directory that has one writer, and whose existing content is never overwritten."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._lock_path = self.path / ".lock"

    def exists(self) -> bool:
        """Return whether the directory holds output of this type."""
        return False

    def check_empty(self, *, resumable: bool = False) -> None:
        """Raise unless the directory is missing or empty, ignoring lock files and temporary directories."""
        # A process that is killed at startup leaves these.
        ignored_paths = {self._lock_path, *filter(Path.is_dir, self.path.glob("*.partial"))}
        if self.path.exists() and (self.path.is_file() or set(self.path.iterdir()) - ignored_paths):
            can_resume = resumable and (self._lock_path.exists() or self.exists())
            advice = "pass --resume to continue it, or choose" if can_resume else "choose"
            raise FileExistsError(f"{self.path}: already exists; {advice} another --out")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and lock it exclusively. The OS releases the lock if this process exits."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock_path).acquire(blocking=False)
        except Timeout:
            raise OSError(f"{self.path}: another process is writing to this directory") from None
        with lock:
            yield
            # The output is complete, and may be shared. Windows cannot delete an open file, but filelock
            # does so on release.
            with suppress(OSError):
                self._lock_path.unlink()


class GraftDirectory(OutputDirectory):
    """The weights of a graft, without its base model."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.config_path, self.weights_path = self.path / "graft.json", self.path / "graft.safetensors"

    def exists(self) -> bool:
        return self.config_path.exists()

    def has_adapter(self) -> bool:
        return (self.path / ADAPTER_CONFIG_NAME).exists()

    def check_no_adapter(self) -> None:
        """Raise if the graft was saved with a peft adapter, which the commands would omit."""
        if self.has_adapter():
            raise ValueError(f"{self.path}: also holds a peft adapter, so open it with AutoModelForCausalLM")


class ExportDirectory(OutputDirectory):
    """A model saved in the transformers format."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.weights_path = self.path / "model.safetensors"

    def exists(self) -> bool:
        return self.weights_path.exists()


class ComparisonDirectory(OutputDirectory):
    """The plan and the report of a comparison. Its training runs are subdirectories."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.plan_path, self.table_path = self.path / "comparison.json", self.path / "table.md"
        self.curves_plot_path, self.experts_plot_path = self.path / "curves.png", self.path / "experts.png"
        self.speedup_plot_path = self.path / "speedup.png"

    def exists(self) -> bool:
        return self.plan_path.exists()
