"""Opening the whole-model pickles and the folded state dicts of format 1.

Its pickles name three modules that are gone. This one stands in for them.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch import _layers, functional
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.reporting.forecast import Forecast
from normkit.torch._convert.synchronize import FORMER_CLASS, SyncBatchNormAct  # noqa: F401
from normkit.torch._private import BatchNormBase, InstanceNormBase, has_own_pre_hooks
from normkit.torch._sync import SyncBatchNorm as _SyncBatchNorm

for _name in ("layers", "methods", "sync"):
    sys.modules[f"normkit.torch._convert.{_name}"] = sys.modules[__name__]


def _create(create: Any, arguments: tuple[Any, ...]) -> nn.Module:
    """A module that had rewritten methods."""
    kind = arguments[0]
    is_norm = issubclass(kind, (*known.NORM_LAYERS, BatchNormBase, InstanceNormBase))
    return create(*arguments) if is_norm else classes.new_converted(kind)  # type: ignore[no-any-return]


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


def _upgrade_folded(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Format 1 kept a scale and an offset, or only the changed weights of the layer before."""
    if folded.MARK not in vars(model):
        return
    paths = {id(module): prefix + name + "." * bool(name) for name, module in model.named_modules()}
    found = [module for module in model.modules() if isinstance(module, folded.CLASSES)]
    own = {
        paths[id(norm)] + name for norm in found for name in norm.state_dict() if "." not in name
    }
    if (
        not found
        or not own.isdisjoint(state)
        or (model.state_dict(prefix=prefix).keys() - own) - state.keys()
    ):
        return
    forecast = Forecast(model)
    for norm in found:
        path = paths[id(norm)]
        inner = path + "norm." * bool(norm.following)
        scale, offset = (state.pop(inner + name, None) for name in ("scale", "offset"))
        layer = next(iter(forecast.layers_before.get(id(norm), ())), None)
        before = paths.get(id(layer), "")
        added = (
            state.pop(before + "bias", None) if layer is not None and layer.bias is None else None
        )
        if scale is None:
            if layer is None:
                continue
            scale = torch.ones_like(norm.running_var)
            offset = torch.zeros_like(scale) if added is None else added
        elif layer is not None and (added is not None or _was_absorbed(layer, norm, before, path)):
            weight = state[before + "weight"]
            state[before + "weight"] = folded.scaled_weight(layer, weight, 1 / scale)
            if added is None:
                state[before + "bias"] = ((state[before + "bias"] - offset) / scale).to(
                    weight.dtype
                )
        state.update(
            {path + name: value for name, value in _as_batch_norm(norm, scale, offset).items()}
        )


def _was_absorbed(layer: Any, norm: nn.Module, layer_path: str, norm_path: str) -> bool:
    """Whether format 1 had changed the layer although it kept the pair, as it did for 1-D norms."""
    is_1d = issubclass(vars(norm)[folded.FORMER_CLASS], nn.BatchNorm1d | nn.SyncBatchNorm)
    are_siblings = layer_path.split(".")[:-2] == norm_path.split(".")[:-2]
    return is_1d and are_siblings and layer.bias is not None and layer.weight.dtype.itemsize >= 4


def _as_batch_norm(norm: Any, scale: Tensor, offset: Tensor) -> dict[str, Tensor]:
    tensors = {
        name: torch.zeros_like(value)
        for name, value in norm.state_dict().items()
        if "." not in name
    }
    if "weight" in tensors and "bias" in tensors:
        return tensors | {
            "weight": scale,
            "bias": offset,
            "running_var": torch.ones_like(scale) - norm.eps,
        }
    unit = {"weight": scale.sign()} if "weight" in tensors else {}
    return tensors | unit | {"running_mean": -offset / scale, "running_var": scale**-2 - norm.eps}


classes.BEFORE_LOADING.append(_upgrade_folded)
