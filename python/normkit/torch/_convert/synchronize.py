"""Giving a model's BatchNorms the statistics of all ranks, and taking that back."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from normkit._call import bad_value
from normkit.torch import _layers
from normkit.torch._private import BatchNormBase
from normkit.torch._sync import SyncBatchNorm, has_peers

FORMER_CLASS = "unsynchronised_class"
_OUR_FORWARD = _layers.BatchNorm1d.forward


class SyncBatchNormAct(SyncBatchNorm):
    """timm's BatchNorm, dropout and activation in one, once `convert` has synchronised it."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        y: Tensor = self.act(self.drop(super().forward(x)))
        return y


class AdoptedSyncBatchNorm(SyncBatchNorm, nn.SyncBatchNorm):
    """Passes for PyTorch's, so that code which freezes those still finds it.

    `DistributedDataParallel` then refuses it on CPUs.
    """


def is_timms(module: nn.Module) -> bool:
    """Whether its `forward` is that of timm's BatchNorm, dropout and activation in one."""
    forward = type(module).forward
    is_named = getattr(forward, "__qualname__", None) == "BatchNormAct2d.forward"
    return is_named and forward.__globals__.get("__name__") == "timm.layers.norm_act"


def synchronize(model: nn.Module, group: Any, is_asked_for: bool) -> None:
    """Changes every BatchNorm that is not synchronised yet, or none.

    `is_asked_for` says that the model's code tests for PyTorch's SyncBatchNorm.
    """
    changes: list[tuple[Any, type[nn.Module]]] = [
        (module, _synchronized_class(name, module))
        for name, module in model.named_modules()
        if isinstance(module, BatchNormBase) and not isinstance(module, SyncBatchNorm)
        if type(module) is nn.SyncBatchNorm or not isinstance(module, nn.SyncBatchNorm)
    ]
    for module, synchronized in changes:
        vars(module).setdefault("process_group", group)
        adopts = is_asked_for and synchronized is SyncBatchNorm
        _become(module, AdoptedSyncBatchNorm if adopts else synchronized)


def adopt_synchronised(modules: list[nn.Module], is_asked_for: bool) -> None:
    """Takes over PyTorch's SyncBatchNorm where there are other ranks.

    Ours sends other messages, so a layer cannot leave some calls to PyTorch as other norms do.
    """
    if has_peers(None):
        # PyTorch's trains only on an accelerator, so elsewhere no script relies on its class.
        passes = is_asked_for or torch.accelerator.is_available()
        for module in modules:
            if type(module) is nn.SyncBatchNorm and "forward" not in vars(module):
                _become(module, AdoptedSyncBatchNorm if passes else SyncBatchNorm)


def _become(module: nn.Module, synchronized: type[nn.Module]) -> None:
    vars(module)[FORMER_CLASS] = type(module)
    module.__class__ = synchronized
    if not hasattr(module, "activation"):
        vars(module)["activation"] = None


def unsynchronize(module: nn.Module) -> None:
    former = vars(module).get(FORMER_CLASS)
    if former is None:
        return
    if former.forward is not _OUR_FORWARD:
        # With an activation that was set since, the former class would compute something else.
        if module.activation is not None:
            return
        del vars(module)["activation"]
    del vars(module)[FORMER_CLASS]
    if former is not nn.SyncBatchNorm:
        del vars(module)["process_group"]
    module.__class__ = former


def _synchronized_class(name: str, module: nn.Module) -> type[nn.Module]:
    forward = type(module).forward
    if "forward" in vars(module):
        found = "one that has been given its own `forward`"
    elif parametrize.is_parametrized(module) or any(map(is_lazy, module.buffers(recurse=False))):
        found = "one with lazy or parametrised tensors"
    elif hasattr(module, "activation") and forward is not _OUR_FORWARD:
        found = "one with an `activation` of its own"
    elif (type(module).train, type(module).__call__) != (nn.Module.train, nn.Module.__call__):
        found = f"{type(module).__name__}, which has its own `train` or `__call__`"
    elif is_timms(module):
        return SyncBatchNormAct
    elif forward in (_OUR_FORWARD, nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward):
        return SyncBatchNorm
    else:
        found = f"{type(module).__name__}, which has its own `forward`"
    raise bad_value("model", f"a BatchNorm that can be synchronised at {name!r}", found)
