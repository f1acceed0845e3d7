"""A folded BatchNorm, and the linear layers that wait to see whether it is their only reader.

Nothing is kept between calls, since a write through `.data` would leave a copy stale unnoticed. A
tracer gets folded weights. Otherwise the engine applies the norm to the layer's output, in the pass
that its add and activation need anyway, which is the faster of the two.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy, has_side_effect

from normkit._native import (
    Output,
    Places,
    Reader,
    Viewed,
    Waiting,
    agreed,
    call_plainly,
    force,
    is_plain,
    is_unobserved,
)
from normkit.torch import functional
from normkit.torch._convert.running.waiting import Norm
from normkit.torch._entry import ANY_RANK, run_frozen
from normkit.torch._private import affine_of, is_observed, running_of
from normkit.torch._scope import twin_of

MARK = "normkit_folds"
"""The key in the `__dict__` of a folded model, and of each layer in it that may fold."""
FORMER_CLASS = "normkit_unfolded_class"
_GIVEN_EPS = "normkit_gave_eps"
ANY = -1
"""The ranks of one of PyTorch's BatchNorms, as opposed to a hand-written one."""


class Linear(Waiting):
    """A linear layer or a convolution that has not run."""

    def __init__(self, layer: Any, x: Tensor) -> None:
        self.layer = layer
        self.x: Any = x

    def compute(self) -> Any:
        x, self.x = self.x, None
        return call_plainly(self.layer, x)


def call_marked(layer: Any, places: Places, x: Any) -> Any:
    """What rewritten code does with a call to a layer that may fold, if anything is watching."""
    # Exporting wraps every module's call, which need not keep a layer from folding.
    is_own = places.are_trusted() or torch.compiler.is_exporting()
    waits = is_own and isinstance(x, Tensor) and is_plain(layer)
    return Linear(layer, x) if waits else call_plainly(layer, x)


class FoldedBatchNorm(nn.Module):
    """What `fold` makes of a BatchNorm: the same tensors, for inference only."""

    __constants__ = ("ranks",)

    following: tuple[str, ...] = ()
    ranks = ANY
    """A bit for each rank of input on which its former class is a BatchNorm."""
    eps: float
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return self.normalize(input)

    def normalize(self, input: Tensor) -> Tensor:
        if self.training:
            message = "a folded model is for inference only: call model.eval()"
            if torch.jit.is_scripting() or not _refuses_later(input, message):  # type: ignore[attr-defined]
                raise RuntimeError(message)
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            if not self.ranks >> input.dim() & 1:
                raise RuntimeError("this folded layer is no BatchNorm for an input of that rank")
        elif not _takes(self, input):
            written: Tensor = twin_of(self, vars(self)[FORMER_CLASS]).forward(input)
            return written
        else:
            y: Tensor | None = None if is_observed() else _run(self, input, None, None)
            if y is not None:
                return y
        return nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps
        )

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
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


@torch.jit.unused
def _refuses_later(x: Tensor, message: str) -> bool:
    """Leaves the error to a graph that is being traced, since some tools trace both modes."""
    traced: Any = x
    if isinstance(traced, Proxy):
        traced.tracer.create_proxy("call_function", _refuse, (message,), {})
    return isinstance(traced, Proxy)


@has_side_effect
def _refuse(message: str) -> None:
    raise RuntimeError(f"{message}, before tracing too")


def become(norm: nn.Module, has_children: bool, eps: float, ranks: int) -> None:
    vars(norm)[FORMER_CLASS] = type(norm)
    if ranks != ANY:
        vars(norm)["ranks"] = ranks
    if "eps" not in vars(norm):
        vars(norm).update({"eps": eps, _GIVEN_EPS: True})
    norm.__class__ = FoldedBatchNormAct if has_children else FoldedBatchNorm


def unfold(norm: nn.Module) -> None:
    if vars(norm).pop(_GIVEN_EPS, False):
        del vars(norm)["eps"]
    if norm.ranks != ANY:
        del vars(norm)["ranks"]
    norm.__class__ = vars(norm).pop(FORMER_CLASS)


def _takes(norm: Any, x: Any) -> bool:
    """Whether a BatchNorm gives what the former class would. Arithmetic promotes and broadcasts."""
    if norm.ranks == ANY:
        return True
    if not (isinstance(x, Tensor) and norm.ranks >> x.dim() & 1):
        return False
    return bool(x.dtype == norm.running_mean.dtype and x.size(1) == norm.running_mean.numel())


def through(norm: Any, value: Any) -> tuple[Any, tuple[str, ...]]:
    """`norm.normalize(value)`, by the layer before if that still waits, and what follows it."""
    if norm.training:
        return norm.normalize(force(value)), norm.following
    if not agreed(is_unobserved()):
        pair = _pair(norm, value)
        y = None if pair is None else _run_folded(*pair, norm)
        return norm.normalize(force(value)) if y is None else y, norm.following
    is_reported = Norm.journal is not None and _pair(norm, value) is not None
    if norm.ranks != ANY and not _takes(
        norm, value.value if type(value) is Output else force(value)
    ):
        return norm.normalize(force(value)), norm.following
    waiting = (_Recorded if torch.is_grad_enabled() else _OnOutput)(norm, value)
    if is_reported:
        Norm.journal.folded(waiting)
    return waiting, norm.following


def _run(norm: Any, x: Any, activation: Any, residual: Any, **more: Any) -> Any:
    if more.keys() - {"overwrite"}:
        return None
    tensors = (*running_of(norm), *affine_of(norm))
    return run_frozen(x, *tensors, norm.eps, activation, residual, **more)


class _OnOutput(Norm):
    engine: Any = Reader.of_layers("batch", ANY_RANK, False)
    keeps_layout = True

    def original(self, x: Any) -> Any:
        return self.layer.normalize(x)


class _Recorded(_OnOutput):
    engine = staticmethod(_run)


def _pair(norm: Any, value: Any) -> tuple[Linear, list[Viewed]] | None:
    """The waiting layer whose output channels are the norm's, and the views between them."""
    views: list[Viewed] = []
    while type(value) is Viewed and value.value is None:
        views.insert(0, value)
        value = value.inner
    if type(value) is not Linear or value.value is not None:
        return None
    layer, rank = value.layer, value.x.dim()
    axis = rank - 1 - (0 if type(layer) is nn.Linear else len(layer.kernel_size))
    fits = _channel_axis(rank, axis, views) == 1 and channels_of(layer) == norm.running_mean.numel()
    if norm.ranks != ANY:
        keeps_type = not torch.is_autocast_enabled(value.x.device.type)
        fits = fits and not views and keeps_type and norm.ranks >> rank & 1
        fits = fits and value.x.dtype == norm.running_mean.dtype
    return (value, views) if fits else None


def _run_folded(waiting: Linear, views: list[Viewed], norm: Any) -> Any:
    layer = waiting.layer
    is_plain_weight = type(layer.weight) is nn.Parameter or torch.compiler.is_exporting()
    # In float16 the folded weights can overflow.
    if not is_plain_weight or layer.weight.dtype == torch.float16:
        return None
    twin = object.__new__(type(layer))
    twin.__dict__.update(layer.__dict__, **_folded_parameters(layer, norm))
    y = waiting.value = twin.forward(waiting.x)
    waiting.x = None
    for view in views:
        y = view.value = view.view(y)
    return y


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


def _folded_parameters(layer: Any, norm: Any) -> dict[str, Tensor]:
    dtype = torch.promote_types(norm.running_var.dtype, torch.float32)
    wide: Any = [
        one if one is None else one.to(dtype) for one in (*running_of(norm), *affine_of(norm))
    ]
    scale, offset = functional.scale_and_offset(*wide, eps=norm.eps)  # type: ignore[misc]
    bias = offset if layer.bias is None else layer.bias * scale + offset
    return {
        "weight": scaled_weight(layer, layer.weight, scale),
        "bias": bias.to(layer.weight.dtype),
    }


def scaled_weight(layer: Any, weight: Tensor, scale: Tensor) -> Tensor:
    """`weight`, with each output channel multiplied by its scale."""
    spread = [1] * (weight.dim() - 2)
    if getattr(layer, "transposed", False):
        # The output channels of a group lie along axis 1 of that group's rows.
        rows = scale.view(layer.groups, -1).repeat_interleave(weight.size(0) // layer.groups, 0)
        return (weight * rows.view(*weight.shape[:2], *spread)).to(weight.dtype)
    return (weight * scale.view(-1, 1, *spread)).to(weight.dtype)
