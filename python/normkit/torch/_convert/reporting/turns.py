"""The one loop that times calls from Python, for `report` and for the benchmarks."""

import statistics
from collections.abc import Callable, Mapping
from timeit import default_timer
from typing import Any

Measure = Callable[[], float]
"""It returns the seconds of one call."""


def stopwatch(
    call: Callable[[], Any], calls: int = 1, wait: Callable[[], Any] = lambda: None
) -> Measure:
    """Measures that many calls together. `wait` returns once their device is idle."""

    def measure() -> float:
        wait()
        start = default_timer()
        for _ in range(calls):
            call()
        wait()
        return (default_timer() - start) / calls

    return measure


def take_turns(
    measures: Mapping[str, Measure], is_enough: Callable[[list[float]], bool]
) -> dict[str, list[float]]:
    """Each one's times, until it has enough. By turns, a change in the machine meets them all."""
    times: dict[str, list[float]] = {name: [] for name in measures}
    while wanting := [name for name in measures if not is_enough(times[name])]:
        for name in wanting:
            times[name].append(measures[name]())
    return times


def medians(measures: Mapping[str, Measure], rounds: int, seconds: float = 0) -> dict[str, float]:
    """Of that many rounds, and of more until the `seconds` have passed."""
    end = default_timer() + seconds
    times = take_turns(measures, lambda found: len(found) >= rounds and default_timer() >= end)
    return {name: statistics.median(found) for name, found in times.items()}
