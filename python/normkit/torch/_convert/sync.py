"""Giving a model's BatchNorms the statistics of all ranks, and taking that back."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from normkit._call import bad_value
from normkit.torch import _layers, _sync
from normkit.torch._activation import is_fusable
from normkit.torch._convert.layers import Converted, SyncBatchNorm
from normkit.torch._convert.methods import restore_methods
from normkit.torch._convert.pending import is_rewritten, is_unobserved
from normkit.torch._convert.uses import is_timms

_FORMER_CLASS = "unsynchronised_class"


class SyncBatchNormAct(_sync.SyncBatchNorm):
    """timm's BatchNorm, dropout and activation in one."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        drop, act = self.drop, self.act
        if type(drop) is nn.Identity and is_fusable(act) and all(map(is_unobserved, (drop, act))):
            return super().forward(x, activation=act)
        y: Tensor = act(drop(super().forward(x)))
        return y


def synchronize(model: nn.Module, group: Any) -> None:
    """Changes every BatchNorm that is not synchronised yet, or none."""
    changes: list[tuple[nn.Module, type[nn.Module]]] = [
        (module, _synchronized_class(name, module))
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm)
        and not isinstance(module, (nn.SyncBatchNorm, _sync.SyncBatchNorm))
    ]
    for module, synchronized in changes:
        restore_methods(module)
        vars(module).update({_FORMER_CLASS: type(module), "process_group": group})
        module.__class__ = synchronized
        if "activation" not in module._modules:
            vars(module).setdefault("activation", None)


def unsynchronize(module: nn.Module) -> None:
    former = vars(module).get(_FORMER_CLASS)
    if former is None:
        return
    if not issubclass(former, _layers._FusedBatchNorm):
        # With an activation that was set since, the former class would compute something else.
        if module.activation is not None:
            return
        del vars(module)["activation"]
    del vars(module)[_FORMER_CLASS], vars(module)["process_group"]
    module.__class__ = former


def _synchronized_class(name: str, module: nn.Module) -> type[nn.Module]:
    forward = type(module).forward
    is_ours = forward in (Converted.forward, _layers._FusedBatchNorm.forward)
    if "forward" in vars(module) and not is_rewritten(module.forward):
        found = "one that has been given its own `forward`"
    elif parametrize.is_parametrized(module) or any(map(is_lazy, module.buffers(recurse=False))):
        found = "one with lazy or parametrised tensors"
    elif hasattr(module, "activation") and not is_ours:
        found = "one with an `activation` of its own"
    elif is_timms(module):
        return SyncBatchNormAct
    elif is_ours or forward is _BatchNorm.forward:
        return SyncBatchNorm
    else:
        found = f"{type(module).__name__}, which has its own `forward`"
    raise bad_value("model", f"a BatchNorm that can be synchronised at {name!r}", found)
