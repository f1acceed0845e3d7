"""A folded BatchNorm, and the linear layers that wait to see whether it is their only reader.

The model's own tensors never change. Folded weights are made from them at the first call that can
use them, so every other use of a layer, and the state dict, stay as they were.
"""

import ctypes
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._native import (
    Output,
    Places,
    Viewed,
    Waiting,
    call_plainly,
    force,
    is_plain,
    is_unobserved,
)
from normkit.torch import functional
from normkit.torch._convert.running.waiting import Norm
from normkit.torch._entry import run_frozen
from normkit.torch._private import (
    affine_of,
    is_observed,
    linear_code,
    running_of,
    version_getter,
    version_of,
)
from normkit.torch._scope import twin_of

MARK = "normkit_folds"
"""The key in the `__dict__` of a folded model, and of each layer in it that may fold."""
FORMER_CLASS = "normkit_unfolded_class"
_GIVEN_EPS = "normkit_gave_eps"


class Linear(Waiting):
    """A linear layer or a convolution that has not run."""

    def __init__(self, layer: Any, x: Tensor) -> None:
        self.layer = layer
        self.x: Any = x

    def compute(self) -> Any:
        x, self.x = self.x, None
        return self.layer.forward(x) if is_unobserved() else call_plainly(self.layer, x)


def call_marked(layer: Any, places: Places, x: Any) -> Any:
    """What rewritten code does with a call to a layer that may fold."""
    # Exporting wraps every module's call, which need not keep a layer from folding.
    is_own = places.are_trusted() or torch.compiler.is_exporting()
    waits = is_own and isinstance(x, Tensor) and is_plain(layer)
    return Linear(layer, x) if waits else call_plainly(layer, x)


class _Weights(NamedTuple):
    stamp: list[Any]
    sources: list[Tensor]
    """Holding these keeps their addresses from being used again."""
    watched: list[Any]
    seen: list[bytes]
    """The bytes that are watched of each source on the CPU, as they are and as they were."""
    folded: tuple[Tensor, Tensor] | None


# By the `id` of the norm, and then of the layer.
_CACHE: dict[int, dict[int, _Weights]] = {}


class FoldedBatchNorm(nn.Module):
    """What `fold` makes of a BatchNorm: the same tensors, for inference only."""

    following: tuple[str, ...] = ()
    eps: float
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return self.normalize(input)

    def normalize(self, input: Tensor) -> Tensor:
        if self.training:
            raise RuntimeError("a folded model is for inference only: call model.eval()")
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            y: Tensor | None = None if is_observed() else _run(self, input, None, None)
            if y is not None:
                return y
        return nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps
        )

    def train(self, mode: bool = True) -> Any:
        forget(self)
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        forget(self)
        # The former class may know of older checkpoints.
        twin_of(self, vars(self)[FORMER_CLASS])._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.running_mean.numel()}, eps={self.eps}"


class FoldedBatchNormAct(FoldedBatchNorm):
    """The same for timm's BatchNorm, dropout and activation in one."""

    following = ("drop", "act")
    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(self.drop(self.normalize(x)))
        return y


CLASSES = (FoldedBatchNorm, FoldedBatchNormAct)


def become(norm: nn.Module, has_children: bool, eps: float) -> None:
    vars(norm)[FORMER_CLASS] = type(norm)
    if "eps" not in vars(norm):
        vars(norm).update({"eps": eps, _GIVEN_EPS: True})
    norm.__class__ = FoldedBatchNormAct if has_children else FoldedBatchNorm


def unfold(norm: nn.Module) -> None:
    forget(norm)
    if vars(norm).pop(_GIVEN_EPS, False):
        del vars(norm)["eps"]
    norm.__class__ = vars(norm).pop(FORMER_CLASS)


def forget(norm: nn.Module) -> None:
    _CACHE.get(id(norm), {}).clear()


def through(norm: Any, value: Any) -> tuple[Any, tuple[str, ...]]:
    """`norm.normalize(value)`, by the layer before if that still waits, and what follows it."""
    views = []
    layer = value
    while type(layer) is Viewed and layer.value is None:
        views.append(layer)
        layer = layer.inner
    if type(layer) is Linear and layer.value is None and not norm.training:
        y = _run_folded(layer, views[::-1], norm)
        if y is not None:
            if Norm.journal is not None:
                Norm.journal.folded(norm)
            return y, norm.following
    if norm.training or not is_unobserved():
        return norm.normalize(force(value)), norm.following
    return _Unfolded(norm, value), norm.following


def _run(norm: Any, x: Any, activation: Any, residual: Any, **more: Any) -> Any:
    if more.keys() - {"overwrite"}:
        return None
    tensors = (*running_of(norm), *affine_of(norm))
    return run_frozen(x, *tensors, norm.eps, activation, residual, **more)


class _Unfolded(Norm):
    engine, keeps_layout = staticmethod(_run), True

    def original(self, x: Any) -> Any:
        return self.layer.normalize(x)


def _run_folded(waiting: Linear, views: list[Viewed], norm: Any) -> Any:
    layer, x = waiting.layer, waiting.x
    rank = x.dim()
    axis = rank - 1 - (0 if type(layer) is nn.Linear else len(layer.kernel_size))
    if (_channel_axis(rank, axis, views) if views else axis) != 1:
        return None
    if channels_of(layer) != running_of(norm)[0].numel():
        return None
    weights = _weights(layer, norm)
    if weights is None:
        return None
    y = waiting.value = _run_on(weights, layer, x)
    waiting.x = None
    for view in views:
        y = view.value = view.view(y)
    return Output(y, not views)


def _run_on(weights: tuple[Tensor, Tensor], layer: Any, x: Tensor) -> Any:
    code = linear_code(type(layer))
    if code is not None:
        return (getattr(layer, code) if isinstance(code, str) else code)(x, *weights)
    twin = object.__new__(type(layer))
    twin.__dict__.update(layer.__dict__, weight=weights[0], bias=weights[1])
    return twin.forward(x)


def channels_of(layer: Any) -> int:
    return int(layer.out_features if type(layer) is nn.Linear else layer.out_channels)


def _channel_axis(rank: int, axis: int, views: list[Viewed]) -> int | None:
    """Where an axis is after these views, unless one merges it with another."""
    axes: list[int | None] = list(range(rank))
    try:
        for view in views:
            args = view.args[0] if isinstance(view.args[0], tuple | list) else view.args
            places = [range(len(axes))[place] for place in args]
            if view.name == "permute":
                axes = [axes[place] for place in places]
            elif view.name == "transpose":
                first, second = places
                axes[first], axes[second] = axes[second], axes[first]
            else:
                first, last = (*places, len(axes) - 1)[:2]
                axes[first : last + 1] = [axes[first] if first == last else None]
        return axes.index(axis)
    except (IndexError, TypeError, ValueError):
        return None


def _weights(layer: Any, norm: Any) -> tuple[Tensor, Tensor] | None:
    tensors = (*affine_of(layer), *affine_of(norm), *running_of(norm))
    sources = [tensor for tensor in tensors if tensor is not None]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sources)
    if needs_gradient or not is_unobserved() or type(sources[0]) is not nn.Parameter:
        # Nothing here may read a value, and in float16 the weights can overflow.
        is_safe = type(sources[0]) is nn.Parameter or torch.compiler.is_exporting()
        is_safe = is_safe and sources[0].dtype != torch.float16
        return _fold(layer, norm, torch.float32) if is_safe else None
    try:
        versions = list(map(version_getter, sources))
    except (AttributeError, RuntimeError):
        versions = [tensor.is_inference() or version_of(tensor) for tensor in sources]
    stamp = [norm.eps, *versions, *map(Tensor.data_ptr, sources)]
    cache = _CACHE.get(id(norm))
    if cache is None:
        cache = _CACHE[id(norm)] = {}
        weakref.finalize(norm, _CACHE.pop, id(norm))
    entry = cache.get(id(layer))
    # A write through `.data` changes no version, but nearly always those bytes.
    if entry is None or entry.stamp != stamp or list(map(bytes, entry.watched)) != entry.seen:
        with torch.inference_mode(False), torch.no_grad():
            folded = _fold(layer, norm, torch.float32 if sources[0].is_mps else torch.float64)
            is_finite = sources[0].is_meta or all(tensor.isfinite().all() for tensor in folded)
            kept = [tensor.detach() for tensor in sources]
        watched = [_watched(tensor) for tensor in kept if tensor.is_cpu]
        seen = list(map(bytes, watched))
        entry = cache[id(layer)] = _Weights(
            stamp, kept, watched, seen, folded if is_finite else None
        )
    return entry.folded


def _watched(tensor: Tensor) -> Any:
    stored = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    # Reading all of a weight would cost more than folding saves.
    size = tensor.nbytes if tensor.dim() == 1 else min(64, tensor.nbytes)
    return (ctypes.c_char * min(size, int(stored))).from_address(tensor.data_ptr())


def _fold(layer: Any, norm: Any, least: torch.dtype) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(norm.running_var.dtype, least)
    wide: Any = [
        one if one is None else one.to(dtype) for one in (*running_of(norm), *affine_of(norm))
    ]
    scale, offset = functional.scale_and_offset(*wide, eps=norm.eps)  # type: ignore[misc]
    bias = offset if layer.bias is None else layer.bias * scale + offset
    return scaled_weight(layer, layer.weight, scale), bias.to(layer.weight.dtype)


def scaled_weight(layer: Any, weight: Tensor, scale: Tensor) -> Tensor:
    """`weight`, with each output channel multiplied by its scale."""
    spread = [1] * (weight.dim() - 2)
    if getattr(layer, "transposed", False):
        # The output channels of a group lie along axis 1 of that group's rows.
        rows = scale.view(layer.groups, -1).repeat_interleave(weight.size(0) // layer.groups, 0)
        return (weight * rows.view(*weight.shape[:2], *spread)).to(weight.dtype)
    return (weight * scale.view(-1, 1, *spread)).to(weight.dtype)
