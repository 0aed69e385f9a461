"""Interleaved timing of several functions."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_MAX_CALLS_PER_ROUND = 200


def measure_times_ms(
    functions: Sequence[Callable[..., Any]],
    create_arguments: Callable[[], tuple[Any, ...]] = tuple,
    *,
    seconds: float = 0,
    round_count: int = 5,
    warmup_count: int = 2,
    device: torch.device | str = "cpu",
) -> list[list[float]]:
    """Return each function's times for `function(*create_arguments())`, without the arguments' creation.

    The functions are interleaved, so that noise affects them equally. In each of `round_count` rounds,
    each function runs at least once, and then for its share of `seconds`.
    """

    def synchronize() -> None:
        if torch.device(device).type != "cpu":
            torch.accelerator.synchronize(device)

    def time_call(function: Callable[..., Any]) -> float:
        arguments = create_arguments()
        synchronize()
        start = time.perf_counter()
        function(*arguments)
        synchronize()
        return 1e3 * (time.perf_counter() - start)

    def time_round(function: Callable[..., Any]) -> list[float]:
        times = [time_call(function)]
        while len(times) < _MAX_CALLS_PER_ROUND and sum(times) < 1e3 * seconds / round_count:
            times.append(time_call(function))
        return times

    for function in [*functions] * warmup_count:
        time_call(function)
    results: list[list[float]] = [[] for _ in functions]
    for _ in range(round_count):
        for times, function in zip(results, functions, strict=True):
            times += time_round(function)
    return results


def measure_median_ms(functions: Sequence[Callable[..., Any]], *args: Any, **options: Any) -> list[float]:
    """Return each function's median time. The arguments are those of `measure_times_ms`."""
    return [statistics.median(times) for times in measure_times_ms(functions, *args, **options)]
