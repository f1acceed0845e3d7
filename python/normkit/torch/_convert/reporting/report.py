"""What became of each norm."""

from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from normkit.torch import _written
from normkit.torch._convert import classes, fold, folded, known
from normkit.torch._convert.demands import Demands, demands_of
from normkit.torch._convert.model import callers, modules_of
from normkit.torch._convert.reporting.forecast import Forecast
from normkit.torch._convert.reporting.outcomes import Outcome, Status, unproved
from normkit.torch._convert.reporting.trial import Cost, try_example
from normkit.torch._convert.running import norms
from normkit.torch._data_norm import DataNorm
from normkit.torch._fused import FusedNorm
from normkit.torch._private import BatchNormBase, InstanceNormBase
from normkit.torch._sparse import SparseBatchNorm

_OURS = (FusedNorm, DataNorm, SparseBatchNorm)
_NORMS = (*known.NORM_LAYERS, BatchNormBase, InstanceNormBase, *folded.CLASSES, *_OURS)
_WORST_FIRST: tuple[Status, ...] = ("skipped", "replaced", "fused", "folded")


class Entry(NamedTuple):
    name: str
    status: Status
    detail: str


class Report(list[Entry]):
    """An entry of `name`, `status` and `detail` for each norm. It prints as a table."""

    difference: float | None = None
    """With an example: the largest difference between an output and the original's."""
    original: Cost | None = None
    converted: Cost | None = None
    """With an example: the `seconds` and `peak_bytes` of a call."""

    def __str__(self) -> str:
        counts = Counter(entry.status for entry in self)
        width = max((len(entry.name) for entry in self), default=0)
        rows = [f"{name:{width}}  {status:8}  {detail}" for name, status, detail in self]
        rows.append(
            ", ".join(f"{count} {status}" for status, count in counts.items()) or "no norms"
        )
        if self.original and self.converted:
            rows.append(f"largest difference: {self.difference:.2g}")
            for name, cost in (("original", self.original), ("converted", self.converted)):
                rows.append(
                    f"{name}: {cost.seconds * 1e3:.4g} ms, {cost.peak_bytes / 2**20:.4g} MiB"
                )
        return "\n".join(rows)

    __repr__ = __str__


def report(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Report:
    """What `convert` or `fold` does to each norm of `model`, and why it does no more.

    Alone, it reads the model's code for its present mode. With the arguments of an example call, it
    says what ran, and measures copies of the model, converted and not. The model is not changed.
    """
    demands = demands_of(modules_of(model))
    forecast = Forecast(model)
    trial = try_example(model, inputs, keywords) if inputs or keywords else None
    reasons = _Reasons(model, forecast, demands)
    entries = Report()
    module: nn.Module
    for name, module in model.named_modules():
        expected = forecast.outcomes.of(module)
        found = expected if trial is None else trial.outcomes.get(name, [])
        has_run = any(one.status != "skipped" for one in found)
        if not (expected or has_run or reasons.is_listed(module)):
            continue
        if trial is not None:
            found = _explained(module, found, expected, trial.calls[name])
        status, detail = _summary(found or [reasons.unseen(module)])
        if folded.MARK in vars(model) and status != "folded" and fold.is_foldable(module):
            detail += f"; not folded, since {reasons.unfolded(module)}"
        entries.append(Entry(name or "(model)", status, detail))
    if trial is not None:
        entries.difference, entries.original, entries.converted = trial[2:]
    return entries


def _explained(
    module: nn.Module, ran: list[Outcome], expected: list[Outcome], calls: int
) -> list[Outcome]:
    """What ran at each of an example's calls, with the forecast's reasons."""
    if not (ran or calls):
        return [Outcome("skipped", "the example does not call it")]
    reasons = {one.status: one for one in reversed(expected) if one.status != "fused"}
    found = [reasons.get("replaced", one) if one.status == "replaced" else one for one in ran]
    if expected and len(ran) < calls and (not ran or isinstance(module, _NORMS)):
        why = "the engine does not take its input, a mode was on, or its caller ran as written"
        declined = Outcome("skipped", why)
        found.append(reasons.get("skipped", declined))
    return found


def _summary(found: list[Outcome]) -> Outcome:
    """The status that holds at every call, and what happens at each."""
    distinct = sorted(set(found), key=lambda one: (_WORST_FIRST.index(one.status), one.detail))
    first, *others = distinct
    better = [one for one in others if one.status != "replaced"]
    elsewhere = "".join(f"; on another path {one.status} {one.detail}" for one in better)
    return Outcome(first.status, first.detail + elsewhere)


class _Reasons:
    def __init__(self, model: nn.Module, forecast: Forecast, demands: Demands) -> None:
        self.forecast, self.tested = forecast, demands.by_kind
        self.parents = {id(child): one for one in model.modules() for child in one.children()}
        self.kept = {id(module): why for module, why in callers(model, demands)}

    def is_listed(self, module: nn.Module) -> bool:
        is_leaf = not any(next(child.parameters(), None) is not None for child in module.children())
        is_written = (
            is_leaf and norms.is_norm(module) and not any(map(norms.is_norm, module.children()))
        )
        return isinstance(module, _NORMS) or is_written

    def unseen(self, module: nn.Module) -> Outcome:
        """Why no call of a norm is seen to reach the engine."""
        parent, kind = self.parents.get(id(module)), type(module)
        written = _written.guess(module) if _written.may_be_norm(kind) else None
        if isinstance(module, _OURS):
            why = "it is normkit's already"
        elif isinstance(written, str):
            return unproved(written)
        elif id(module) in self.forecast.obstacles:
            why = self.forecast.obstacles[id(module)]
        elif parent is None:
            why = "a norm is run by its caller: convert the module that calls it"
        else:
            why = self._of_caller(parent)
        return Outcome("skipped", why)

    def _of_caller(self, caller: Any) -> str:
        while id(caller) not in self.kept and id(caller) in self.parents:
            caller = self.parents[id(caller)]
        if not classes.is_converted(caller):
            return "it has not been converted"
        if id(caller) in self.forecast.obstacles:
            return self.forecast.obstacles[id(caller)]
        if classes.KEPT in vars(caller):
            why = self.kept.get(id(caller)) or "it could not be when it was converted"
            return f"{type(caller).__name__} is not rewritten, since {why}"
        return "no call of it is seen in the source, so only an example can tell"

    def unfolded(self, module: nn.Module) -> str:
        is_ready = isinstance(module, folded.CLASSES)
        why = None if is_ready else fold.obstacle(module, self.tested)
        return why or "it is not the only reader of a plain linear layer or convolution"
