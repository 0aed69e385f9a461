"""Progress messages for long phases. They are log lines, so they also appear in a pipe."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator

# The interval between messages is a fraction of the elapsed time, within these bounds in seconds.
_MIN_INTERVAL, _MAX_INTERVAL, _INTERVAL_FRACTION = 2.0, 60.0, 0.2


class ProgressLog:
    """Periodically logs how many of the `total` `units` of `action` are done."""

    def __init__(self, logger: logging.Logger, action: str, units: str, total: int | None = None) -> None:
        self._logger, self._action, self._units, self._total = logger, action, units, total
        self._start_time, self._next_seconds, self._count = time.monotonic(), _MIN_INTERVAL, 0

    def advance(self, count: int) -> None:
        self._count += count
        if (seconds := time.monotonic() - self._start_time) < self._next_seconds:
            return
        self._next_seconds = seconds + min(max(_INTERVAL_FRACTION * seconds, _MIN_INTERVAL), _MAX_INTERVAL)
        message = f"{self._action}: {self._count:,} {self._units} in {seconds:,.0f} s"
        if self._total and self._count:
            fraction = min(self._count / self._total, 1)
            message += f" ({fraction:.0%}, {seconds * (1 / fraction - 1):,.0f} s left)"
        self._logger.info("%s", message)

    def track[Item](self, items: Iterable[Item], get_size: Callable[[Item], int]) -> Iterator[Item]:
        """Yield `items`, and advance by the size of each once it has been consumed."""
        for item in items:
            yield item
            self.advance(get_size(item))
