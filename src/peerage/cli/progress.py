"""The progress bar of a run."""

import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from peerage.cli.printing import print_text

_LINE_INTERVAL_SECONDS = 10


class TrainingProgress:
    """Shows a progress bar if stderr is a terminal, and prints a line for each validation.

    Without a terminal, it prints a line at regular intervals instead of the bar.
    """

    def __init__(self, steps: int, split_name: str = "validation") -> None:
        self._split_name = split_name
        console = Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=steps)
        self._steps, self._last_line_time = steps, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._bar.stop()

    def update(self, metrics: dict[str, Any]) -> None:
        throughput = f"{metrics['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in metrics:
            throughput += f"  MFU {metrics['mfu']:.1%}"
        description = f"loss {metrics['loss']:.3f}  {throughput}"
        self._bar.update(self._task, completed=metrics["step"], description=description)
        if "val_loss" in metrics:
            line = "step {step:>6}  loss {loss:.3f}  {split_name} loss {val_loss:.3f}".format(
                split_name=self._split_name, **metrics
            )
            if "usage" in metrics:
                line += "  expert usage {usage:.1%} over {val_tokens:,} tokens".format(**metrics)
            self._bar.stop()
            print_text(f"{line}  {throughput}")
            self._last_line_time = time.monotonic()
        elif self._bar.disable and time.monotonic() - self._last_line_time >= _LINE_INTERVAL_SECONDS:
            print_text(f"step {metrics['step']:>6} of {self._steps}  {description}")
            self._last_line_time = time.monotonic()
        self._bar.start()
