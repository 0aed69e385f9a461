"""The earlier checkpoints of a run. Each is kept in a directory that opens like the run itself."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from peerage.runs.checkpoint import open_checkpoint
from peerage.runs.directories import GraftDirectory
from peerage.runs.metrics import copy_metrics
from peerage.runs.training_run import FinetuningRun, TrainingRun

_DIRECTORY_NAME = re.compile(r"step-(\d+)")


class CheckpointHistory:
    """Up to `max_count` earlier versions of `checkpoint_path`, in `checkpoints/step-N` beside it."""

    def __init__(self, checkpoint_path: Path, max_count: int) -> None:
        self._checkpoint_path, self._max_count = checkpoint_path, max_count
        self._directory = checkpoint_path.with_name("checkpoints")

    def keep_checkpoint(self, step: int) -> None:
        """Keep the current checkpoint, which is that of `step`. Call this before replacing it."""
        target = self._directory / f"step-{step:06d}"
        if not self._max_count or not self._checkpoint_path.exists() or target.exists():
            return
        run, temporary_directory = TrainingRun(self._checkpoint_path.parent), self._directory / "step.partial"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        config_paths = (
            run.config_path,
            FinetuningRun(run.path).config_path,
            GraftDirectory(run.path).config_path,
        )
        for path in filter(Path.exists, (*config_paths, run.tokenizer_path)):
            shutil.copyfile(path, temporary_directory / path.name)
        copy_metrics(run.metrics_path, temporary_directory / run.metrics_path.name, step)
        kept_path = temporary_directory / self._checkpoint_path.name
        try:
            kept_path.hardlink_to(self._checkpoint_path)  # A checkpoint is replaced, and never modified.
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(self._checkpoint_path, kept_path)
        temporary_directory.rename(target)

    def remove_oldest(self) -> None:
        """Remove the checkpoints in excess of `max_count`. A `max_count` of 0 removes none."""
        if self._max_count:
            directories = self._find_kept_directories()
            for step in sorted(directories)[: -self._max_count]:
                shutil.rmtree(directories[step])

    def _find_kept_directories(self) -> dict[int, Path]:
        """Return the directories by step, except those in which training was resumed."""
        directories = {}
        for path in self._directory.glob("step-*"):
            with suppress(OSError, ValueError):
                step = int(open_checkpoint(path / self._checkpoint_path.name).metadata.get("step", 0))
                if (match := _DIRECTORY_NAME.fullmatch(path.name)) and int(match[1]) == step:
                    directories[step] = path
        return directories
