"""What happens to a norm at a call, in the words of `report`."""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

from torch import nn

Status = Literal["fused", "replaced", "folded", "skipped"]

ADD_BEFORE, MODULATION, ADD = "the add before it", "the modulation", "the add"
ALONE = "no add or activation is seen to be its only reader"


class Outcome(NamedTuple):
    status: Status
    detail: str


FOLDED = Outcome("folded", "into the layer before")


def fused_with(steps: tuple[str, ...], reason: str = ALONE) -> Outcome:
    if not steps:
        return Outcome("replaced", reason)
    listed = ", ".join(steps[:-1]) + " and " * (len(steps) > 1) + steps[-1]
    return Outcome("fused", f"with {listed}")


def unproved(reason: str) -> Outcome:
    return Outcome("skipped", f"it is not proved to be a norm that normkit has: {reason}")


def name_of(callee: Any) -> str:
    return str(getattr(callee, "__name__", type(callee).__name__))


class Outcomes(defaultdict[int, list[Outcome]]):
    """Each norm's outcomes, one for each call. A twin that shares a `__dict__` is the same norm."""

    def __init__(self) -> None:
        super().__init__(list)

    def of(self, module: nn.Module) -> list[Outcome]:
        return self[id(module.__dict__)]
