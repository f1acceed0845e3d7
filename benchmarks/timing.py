"""Checks and times one case on several engines."""

import statistics
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from normkit.torch._convert.reporting.turns import Measure, take_turns

from .cases import LARGE_BYTES, Case
from .check import Reference
from .engines import ENGINES, native
from .engines.base import UnsupportedError
from .inputs import make_inputs

ROUNDS = 7
TURN_SECONDS = 0.004
"""Short calls are repeated to fill a turn of this length."""
REWARM_SECONDS = 0.02
"""A shorter call is made once more before each turn, to wake its threads and fill the cache."""
ENGINE_SECONDS = 0.5
"""An engine takes no more turns once it has used this much on a case."""


def _wait_for_other_threads() -> None:
    """Thread pools spin for a while after their work, which would slow the next engine."""
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, ProcessLookupError):  # A thread may end meanwhile.
            states = [
                (task / "stat").read_text().rpartition(")")[2].split()[0]
                for task in Path("/proc/self/task").iterdir()
                if int(task.name) != threading.get_native_id()
            ]
            if "R" not in states:
                return


def _turn(timer: Callable[[int], float]) -> Measure:
    # The heap may still have to grow, now that every engine holds its tensors.
    quickest = timer(1)

    def measure() -> float:
        nonlocal quickest
        _wait_for_other_threads()
        seconds = timer(1)
        if seconds < REWARM_SECONDS:
            calls = 1 + int(TURN_SECONDS / max(min(quickest, seconds), 1e-7))
            seconds = timer(calls) / calls
        quickest = min(quickest, seconds)
        return seconds

    return measure


def measure(case: Case, engines: list[str]) -> dict[str, dict]:
    """For each engine that applies, its median `seconds` and `turns`, or why it was `skipped`.

    A result that fails the check is marked `wrong`. A peer is timed even so; normkit is not.
    """
    data = make_inputs(case)
    reference = Reference(data)
    outcomes: dict[str, dict] = {}
    timers = {}
    with ExitStack() as runners:
        for name in engines:
            try:
                if (runner := ENGINES[name](data.private())) is None:
                    outcomes[name] = {}
                    continue
                runners.callback(runner.close)
                fault = reference.fault(runner.first_call())
            except UnsupportedError as reason:
                outcomes[name] = {"skipped": str(reason)}
                continue
            outcomes[name] = {"wrong": fault} if fault else {}
            if not (fault and name.startswith("normkit")):
                timers[name] = runner.time
        if case.bytes > LARGE_BYTES:
            timers["copy"] = native.time_copies
        samples = take_turns(
            {name: _turn(timer) for name, timer in timers.items()},
            lambda found: len(found) == ROUNDS or sum(found) > ENGINE_SECONDS,
        )
    for name, seconds in samples.items():
        outcomes.setdefault(name, {}).update(
            seconds=float(f"{statistics.median(seconds):.4g}"), turns=len(seconds)
        )
    return outcomes
