"""Reading and writing a run's `metrics.jsonl`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peerage.utils.files import write_text_atomically

type Metrics = dict[str, Any]
type MetricsCallback = Callable[[Metrics], None]


def read_metrics(path: Path) -> list[Metrics]:
    """Return the records in `path`, ignoring a final line that a crash truncated."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1] if path.exists() else []
    try:
        records = [json.loads(line) for line in lines if line.strip()]
        required_keys = {"step", "loss", "seconds"}
        if not all(isinstance(record, dict) and required_keys <= record.keys() for record in records):
            raise ValueError("each line must be a JSON object with the keys step, loss and seconds")
    except ValueError as error:
        raise ValueError(f"{path}: corrupt metrics file ({error})") from error
    return records


def copy_metrics(source: Path, target: Path, step: int) -> list[Metrics]:
    """Write the records of `source` up to `step` to `target`, which may be the same file, and return them."""
    records = [metrics for metrics in read_metrics(source) if metrics["step"] <= step]
    write_text_atomically(target, "".join(json.dumps(metrics) + "\n" for metrics in records))
    return records


class MetricsLog:
    """Appends to a run's metrics after `step`. Records of later steps, which were lost, are removed."""

    def __init__(self, path: Path, step: int) -> None:
        self.earlier_metrics = copy_metrics(path, path, step)
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, metrics: Metrics) -> None:
        self._file.write(json.dumps(metrics) + "\n")

    def sync(self) -> None:
        """Flush the file to disk, so that it is as durable as the checkpoint that is written next."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
