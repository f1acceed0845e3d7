"""What an engine is."""

from collections.abc import Callable
from dataclasses import dataclass
from timeit import Timer

from torch import Tensor

from ..inputs import Inputs

Results = dict[str, Tensor]
"""`y` and, for a step, the gradients that `Inputs.differentiable` names."""


class UnsupportedError(Exception):
    """The engine is absent or cannot run the case. The message is recorded as the reason."""


@dataclass
class Runner:
    """One engine, ready to run one case."""

    first_call: Callable[[], Results]
    time: Callable[[int], float]
    """Makes that many calls, and returns the seconds that they took."""
    close: Callable[[], None] = lambda: None


Engine = Callable[[Inputs], Runner | None]
"""Prepares a case, or returns `None` where the engine is not one of the case's peers."""


def python_runner(call: Callable[[], object], results: Callable[..., Results]) -> Runner:
    """Times `call`. `results` turns what it returns into tensors, and is not timed."""
    return Runner(lambda: results(call()), Timer(call).timeit)
