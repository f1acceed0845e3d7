"""The classes that `convert` and `fold` give to a model's own norm objects.

Changing an object's class keeps its parameters, its hooks and every reference to it.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.fx import Proxy

from normkit.torch import _layers, _sync, functional
from normkit.torch._activation import Activation
from normkit.torch._operators import DEVICES

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def prepare(x: Any, kind: str) -> Tensor | None:
    """`x` in the layout that PyTorch's output would have, or `None` if the engine cannot take it.

    Later code may depend on that layout, through `view` or through dropout's draws.
    """
    if type(x) is not Tensor or x.device.type not in DEVICES or x.dtype not in _FLOATS:
        return None
    if x.layout != torch.strided or x.is_nested:
        return None
    if x.is_contiguous():
        return x
    if kind == "rms":
        return None
    if kind == "batch" or (kind == "group" and x.is_cpu):
        if x.is_contiguous(memory_format=torch.channels_last):
            return x
        return x.contiguous(memory_format=suggest_memory_format(x))
    return x.contiguous()


class Converted(nn.Module):
    """Comes before one of our layers, and leaves to PyTorch the inputs that have no kernel."""

    original: ClassVar[type[nn.Module]]
    kind: ClassVar[str]
    activation: Activation

    def prepare(self, x: Any) -> Tensor | None:
        return prepare(x, self.kind)

    def fused(self, x: Tensor, **keywords: Any) -> Tensor:
        """The layer on a prepared input."""
        y: Tensor = super().forward(x, **keywords)
        return y

    def forward(self, input: Tensor, **keywords: Any) -> Tensor:
        x = self.prepare(input)
        if x is None and not (keywords or self.activation or isinstance(input, Proxy)):
            y: Tensor = self.original.forward(self, input)
            return y
        return self.fused(input if x is None else x, **keywords)


class BatchNorm1d(Converted, _layers.BatchNorm1d):
    original, kind = nn.BatchNorm1d, "batch"


class BatchNorm2d(Converted, _layers.BatchNorm2d):
    original, kind = nn.BatchNorm2d, "batch"


class BatchNorm3d(Converted, _layers.BatchNorm3d):
    original, kind = nn.BatchNorm3d, "batch"


class SyncBatchNorm(Converted, _sync.SyncBatchNorm):
    original, kind = nn.SyncBatchNorm, "batch"

    def forward(self, input: Tensor, **keywords: Any) -> Tensor:
        # All ranks must send the same messages, so no input is left to PyTorch's layer.
        x = self.prepare(input)
        return self.fused(input if x is None else x, **keywords)


class _InstanceNorm(Converted, _layers._FusedInstanceNorm):
    kind = "instance"

    def prepare(self, x: Any) -> Tensor | None:
        # PyTorch decides on unbatched inputs and on channel counts that differ from the layer's.
        x = prepare(x, self.kind)
        batched = x is not None and x.dim() == self._get_no_batch_dim() + 1  # type: ignore[no-untyped-call]
        return x if batched and x.size(1) == self.num_features else None


class InstanceNorm1d(_InstanceNorm, _layers.InstanceNorm1d):
    original = nn.InstanceNorm1d


class InstanceNorm2d(_InstanceNorm, _layers.InstanceNorm2d):
    original = nn.InstanceNorm2d


class InstanceNorm3d(_InstanceNorm, _layers.InstanceNorm3d):
    original = nn.InstanceNorm3d


class GroupNorm(Converted, _layers.GroupNorm):
    original, kind = nn.GroupNorm, "group"


class LayerNorm(Converted, _layers.LayerNorm):
    original, kind = nn.LayerNorm, "layer"


class RMSNorm(Converted, _layers.RMSNorm):
    original, kind = nn.RMSNorm, "rms"

    def forward(self, x: Tensor, **keywords: Any) -> Tensor:  # type: ignore[override]
        return super().forward(x, **keywords)


REPLACEMENTS: dict[type[nn.Module], type[Converted]] = {
    layer.original: layer
    for layer in (
        BatchNorm1d,
        BatchNorm2d,
        BatchNorm3d,
        SyncBatchNorm,
        InstanceNorm1d,
        InstanceNorm2d,
        InstanceNorm3d,
        GroupNorm,
        LayerNorm,
        RMSNorm,
    )
}


class _Folded(nn.Module):
    """What `fold` leaves of a BatchNorm."""

    num_features: int
    scale: Tensor
    offset: Tensor

    def require_evaluation(self) -> None:
        if self.training:
            raise RuntimeError("a folded model is for inference only: call model.eval()")

    def extra_repr(self) -> str:
        return str(self.num_features)


class FoldedBatchNorm(_Folded):
    """`scale * x + offset`."""

    activation = None

    def prepare(self, x: Any) -> Tensor | None:
        return prepare(x, "batch")

    def fused(self, x: Tensor, **keywords: Any) -> Tensor:
        self.require_evaluation()
        return functional.folded_batch_norm(x, self.scale, self.offset, **keywords)

    def forward(self, input: Tensor) -> Tensor:
        x = self.prepare(input)
        return self.fused(input if x is None else x)


class AbsorbedBatchNorm(_Folded):
    """The place of a BatchNorm that the layer before now computes."""

    rank: int | None
    """The rank at which that layer's channels are axis 1, if the BatchNorm took others too."""

    def forward(self, input: Tensor) -> Tensor:
        self.require_evaluation()
        if self.rank is None or isinstance(input, Proxy) or input.dim() == self.rank:
            return input
        # The layer scaled another axis than the BatchNorm's, as a Linear does on sequences.
        shape = (-1,) + (1,) * (self.rank - 2)
        x = (input - self.offset.view(shape)) / self.scale.view(shape)
        return functional.folded_batch_norm(x.to(input.dtype), self.scale, self.offset)
