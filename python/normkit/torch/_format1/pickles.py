"""Opening the whole-model pickles of format 1.

They name three modules that are gone. This one stands in for them.
"""

import gc
import sys
from typing import Any

from torch import Tensor, nn

from normkit.torch import _layers, functional
from normkit.torch._convert import classes, known
from normkit.torch._convert.demands import comparers_of, names_itself
from normkit.torch._convert.synchronize import FORMER_CLASS, SyncBatchNormAct  # noqa: F401
from normkit.torch._private import BatchNormBase, InstanceNormBase, has_own_pre_hooks
from normkit.torch._sync import SyncBatchNorm as _SyncBatchNorm

for _name in ("layers", "methods", "sync"):
    sys.modules[f"normkit.torch._convert.{_name}"] = sys.modules[__name__]


def _create(create: Any, arguments: tuple[Any, ...]) -> nn.Module:
    """A module that had rewritten methods."""
    kind = arguments[0]
    is_norm = issubclass(kind, (*known.NORM_LAYERS, BatchNormBase, InstanceNormBase))
    keeps_class = is_norm or names_itself(kind) or _is_compared(kind)
    return create(*arguments) if keeps_class else classes.new_converted(kind)  # type: ignore[no-any-return]


def _is_compared(kind: type) -> bool:
    """The modules around the one that is being unpickled exist already, with no attributes yet."""
    comparers = tuple(comparers_of(kind))
    objects = gc.get_objects() if comparers else ()
    return any(issubclass(type(one), comparers) and not vars(one) for one in objects)


class _Replaced(nn.Module):
    """A norm that `convert` had given a class of ours, on its way back to PyTorch's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        name, former = type(self).__name__, state.get(FORMER_CLASS)
        if name == "SyncBatchNorm":
            is_replaced = former is not None and issubclass(former, _Replaced)
            restored = getattr(nn, former.__name__) if is_replaced else former  # type: ignore[union-attr]
            vars(self)[FORMER_CLASS] = restored or nn.SyncBatchNorm
            self.__class__ = _SyncBatchNorm  # type: ignore[assignment]
        elif self.activation is None and not has_own_pre_hooks(self):
            del vars(self)["activation"]
            self.__class__ = getattr(nn, name)
        else:
            # A hook may be passing it a mask.
            self.__class__ = getattr(_layers, name)


globals().update(
    {kind.__name__: type(kind.__name__, (_Replaced,), {}) for kind in known.NORM_LAYERS}
)


class FoldedBatchNorm(nn.Module):
    """`scale * x + offset`."""

    scale: Tensor
    offset: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            raise RuntimeError("a folded model is for inference only: call model.eval()")
        return self.normalize(input)

    def normalize(self, x: Tensor) -> Tensor:
        return functional.folded_batch_norm(x, self.scale, self.offset)


class AbsorbedBatchNorm(FoldedBatchNorm):
    """The place of a BatchNorm whose numbers are in the weights of the layer before."""

    rank: int | None
    """The rank at which that layer's channels are axis 1, if the BatchNorm took others too."""

    def normalize(self, x: Tensor) -> Tensor:
        if self.rank is None or not isinstance(x, Tensor) or x.dim() == self.rank:
            return x
        shape = (-1,) + (1,) * (self.rank - 2)
        return super().normalize(
            ((x - self.offset.view(shape)) / self.scale.view(shape)).to(x.dtype)
        )
