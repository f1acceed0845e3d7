"""`fold`: BatchNorm as part of the layer before it."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from normkit.torch import _written
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.demands import demands_of
from normkit.torch._convert.model import M, convert, modules_of
from normkit.torch._convert.running import norms
from normkit.torch._convert.synchronize import AdoptedSyncBatchNorm, SyncBatchNormAct, is_timms
from normkit.torch._private import BatchNormBase
from normkit.torch._scope import UNKNOWN
from normkit.torch._sync import SyncBatchNorm

_TENSORS = ("running_mean", "running_var", "weight", "bias")
_USUAL_METHODS = {"forward", "extra_repr", "reset_parameters", "reset_running_stats"}


def fold(model: M) -> M:
    """For inference: makes each BatchNorm part of the linear layer or convolution before it.

    An export or a trace has it in that layer's weights. A plain call applies it to the layer's
    output, with the add and the activation after it. The model is changed in place, converted and
    returned. Its tensors and its state dict stay as they are.
    """
    modules = modules_of(model)
    for name, module in model.named_modules():
        if module.training and (module is model or isinstance(module, BatchNormBase)):
            where = f"its layer {name}" if name else "one"
            raise ValueError(
                f"model: expected evaluation mode, found {where} in training mode:"
                " call model.eval() before fold"
            )
    tested = demands_of(modules).by_kind
    for module in modules:
        classes.drop_idle_forward(module)
        found = known.LAYERS.get(type(module))
        if module is model or (found is not None and found.role == "linear"):
            vars(module)[folded.MARK] = True
        is_new = is_foldable(module) and not isinstance(module, folded.CLASSES)
        if is_new and obstacle(module, tested) is None:
            has_children = is_timms(module) or type(module) is SyncBatchNormAct
            found_for = {} if isinstance(module, BatchNormBase) else _frozen_ranks(module)
            written: Any = next(iter(found_for.values()), module)
            ranks = sum(1 << rank for rank in found_for) or folded.ANY
            folded.become(module, has_children, written.eps, ranks)
    return convert(model)


def is_foldable(module: Any) -> bool:
    """Whether `module` is a BatchNorm, as far as its class or its code says."""
    return isinstance(module, (BatchNormBase, *folded.CLASSES)) or _frozen(module) is not None


def _frozen(module: nn.Module) -> _written.Formula | None:
    found = _written.guess(module) if _written.may_be_norm(type(module)) else None
    return found if isinstance(found, _written.Formula) and found.mean else None


def _frozen_ranks(module: nn.Module) -> dict[int, _written.Formula]:
    """The ranks of input for which a frozen BatchNorm is that very one, with its tensors' type."""
    usual: Any = _frozen(module)
    dtype = getattr(module, usual.mean).dtype
    return {
        rank: usual
        for rank, found in _written.by_rank(module)
        if found == usual and usual.dtype == dtype
    }


def obstacle(norm: Any, tested: list[Any]) -> str | None:
    """Why a BatchNorm cannot become a `FoldedBatchNorm`."""
    kind = type(norm)
    lost = [UNKNOWN, *(base for base in kind.__mro__ if base not in (nn.Module, object))]
    if not set(map(id, lost)).isdisjoint(map(id, tested)):
        return "the model's code tests for its class"
    if "forward" in vars(norm) or parametrize.is_parametrized(norm):
        return "it is parametrised, or has been given its own `forward`"
    if not isinstance(norm, BatchNormBase):
        return _frozen_obstacle(norm)
    if getattr(norm, "activation", None) is not None:
        return "it has an activation of its own"
    is_ours = kind in (SyncBatchNorm, SyncBatchNormAct, AdoptedSyncBatchNorm)
    if not (is_ours or is_timms(norm) or norms.base_of(kind.forward, kind)):
        return f"{kind.__name__} has its own `forward`"
    if not (is_ours or is_timms(norm)) and _adds_names(kind):
        return "its class does more than a BatchNorm"
    if norm.running_mean is None or norm.running_var is None:
        return "it has no running statistics"
    return None


def _adds_names(kind: type) -> bool:
    """Whether the model could use something of its class that a `FoldedBatchNorm` lacks."""
    own = [base for base in kind.__mro__[:-1] if not base.__module__.startswith("torch.nn.")]
    added = {
        name for base in own for name, one in vars(base).items() if type(one) is not classmethod
    }
    return "__call__" in added or any(name[0] != "_" for name in added - _USUAL_METHODS)


def _frozen_obstacle(norm: Any) -> str | None:
    formula = _frozen(norm)
    assert formula is not None
    is_usual = (formula.mean, formula.variance, formula.weight, formula.bias) == _TENSORS
    is_usual = is_usual and getattr(norm, "eps", formula.eps) == formula.eps
    is_usual = is_usual and all(getattr(norm, name).dim() == 1 for name in _TENSORS)
    is_usual = is_usual and not hasattr(norm, "ranks") and bool(_frozen_ranks(norm))
    if not is_usual or formula.following or _adds_names(type(norm)):
        return "its class does more than a BatchNorm"
    if norm.running_mean.requires_grad or norm.running_var.requires_grad:
        return "its statistics have gradients"
    return None
