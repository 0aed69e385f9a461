"""The rows of the tables that compare a time at the usual size with that at ten times the size."""

from collections.abc import Callable, Sequence

from peerage.bench.results import format_number
from peerage.utils.timing import measure_median_ms

SIZE_FACTORS = 1, 10
SCALING_HEADER = ["", "usual size (ms)", "10 times the size (ms)", "ratio"]


def measure_scaling(
    name: str, functions: Sequence[Callable[[], object]], reset: Callable[[], tuple[()]], round_count: int = 3
) -> list[str]:
    """Return the table row of `functions`, one for each of `SIZE_FACTORS`. `reset` runs before each call."""
    small_ms, large_ms = measure_median_ms(functions, reset, round_count=round_count, warmup_count=0)
    return [name, format_number(small_ms), format_number(large_ms), f"{large_ms / small_ms:.1f}"]
