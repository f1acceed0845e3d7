"""What became of each norm."""

from collections import Counter, defaultdict
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from normkit.torch._convert import pending
from normkit.torch._convert.chains import Chain
from normkit.torch._convert.layers import AbsorbedBatchNorm, FoldedBatchNorm
from normkit.torch._convert.methods import fusions, last_norm
from normkit.torch._convert.model import modules_of, obstacle
from normkit.torch._convert.sync import SyncBatchNormAct
from normkit.torch._fused import FusedNorm
from normkit.torch._scope import VARIABLE, class_methods
from normkit.torch._source import parse

Status = Literal["fused", "replaced", "folded", "skipped"]

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, AbsorbedBatchNorm, FoldedBatchNorm)


class Entry(NamedTuple):
    name: str
    status: Status
    detail: str


class Report(list[Entry]):
    """An entry of `name`, `status` and `detail` for each norm. It prints as a table."""

    def __str__(self) -> str:
        counts = Counter(entry.status for entry in self)
        width = max((len(entry.name) for entry in self), default=0)
        rows = [f"{name:{width}}  {status:8}  {detail}" for name, status, detail in self]
        total = ", ".join(f"{count} {status}" for status, count in counts.items())
        return "\n".join([*rows, total or "no norms"])

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """What `convert` or `fold` did to each norm of `model`, and why it did no more."""
    chains: dict[int, list[Chain]] = defaultdict(list)
    notes: dict[int, str] = {}
    for module in modules_of(model):
        forward = dict(class_methods(module)).get("forward")
        for chain in fusions(module):
            if isinstance(chain.start, nn.Module):
                chains[id(last_norm(chain.start))].append(chain)
            elif chain.start is not VARIABLE:
                chains[id(module)].append(chain)
            else:
                note = "fuses at each call that it can, since the method picks its layer as it runs"
                notes.update({id(part): note for part in module.modules()})
        if module._modules and forward is not None and parse(forward) is None:
            note = f"the source of {type(module).__name__}.forward is not available"
            notes.update({id(child): note for child in module.children()})
    return Report(
        Entry(name or "(model)", *_outcome(module, chains[id(module)], notes.get(id(module))))
        for name, module in model.named_modules()
        if isinstance(module, _NORMS) or chains[id(module)]
    )


def _outcome(module: nn.Module, chains: list[Chain], note: str | None) -> tuple[Status, str]:
    if isinstance(module, AbsorbedBatchNorm):
        return "folded", "into the layer before"
    is_layer = isinstance(module, pending.NORMS)
    if not (is_layer or chains):
        if isinstance(module, SyncBatchNormAct):
            return "fused", f"with {type(module.act).__name__}"
        if isinstance(module, FusedNorm):
            return "skipped", "it is normkit's already"
        return "skipped", obstacle(module) or "it has not been converted"
    steps = ", or ".join(dict.fromkeys(filter(None, map(_steps, chains))))
    ends = [chain.end for chain in chains if isinstance(chain.end, nn.Module)]
    if steps and not all(map(pending.is_unobserved, [module, *ends] if is_layer else ends)):
        return "replaced", f"hooks must see the values before {steps}"
    if steps:
        return "fused", f"with {steps}"
    return "replaced", note or "no add or activation is seen to be its only reader"


def _steps(chain: Chain) -> str:
    end: Any = chain.end
    name = "the next call" if end is VARIABLE else getattr(end, "__name__", type(end).__name__)
    return " and ".join(["the add"] * chain.adds + [name] * (end is not None))
