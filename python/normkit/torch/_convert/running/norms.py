"""A call to each kind of norm, as a value that waits."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from normkit._native import IdCache, Output, Sum, as_layer, call_plainly, force, may_repeat, prepare
from normkit.torch import _entry, _sync, _written
from normkit.torch._checkpoint import is_repeat
from normkit.torch._convert import folded, known
from normkit.torch._convert.running.waiting import Norm
from normkit.torch._convert.synchronize import SyncBatchNormAct, is_timms
from normkit.torch._description import STATE
from normkit.torch._fused import FusedNorm
from normkit.torch._private import (
    BatchNormBase,
    InstanceNormBase,
    tables_of,
    without_dispatch_modes,
)
from normkit.torch._scope import twin_of

# What PyTorch's `forward` reads, which a subclass could compute instead.
_READ = (*STATE, "weight", "bias", "eps", "momentum", "_check_input_dim", "_apply_instance_norm")


class _Layer(Norm):
    """A module that computes as one of PyTorch's classes does."""

    base: type[nn.Module]
    autocasts = True

    def original(self, x: Any) -> Any:
        layer = self.layer if type(self.layer) is self.base else twin_of(self.layer, self.base)
        return call_once(layer, layer.forward, x)


class _Tracking(_Layer):
    autocasts, may_update = False, True

    def statistics(self) -> Any:
        return tables_of(self.layer)[1].get("running_mean")


class _Batch(_Tracking):
    keeps_layout = True


def _waiting_class(base: type) -> type[Norm]:
    family = {"batch_norm": _Batch, "instance_norm": _Tracking}.get(known.LAYERS[base].name, _Layer)
    return type(base.__name__, (family,), {"base": base, "engine": _entry.LAYERS[base]})


LAYERS: dict[type, type[Norm]] = {base: _waiting_class(base) for base in known.NORM_LAYERS}


class _Function(_Layer):
    """Its `layer` is one of PyTorch's functions, and the arguments after the input."""

    engine, may_update = _entry.run_function, True

    def original(self, x: Any) -> Any:
        return call_function_once(self.layer, x)

    def statistics(self) -> Any:
        return _running_mean(*self.layer)

    def updates(self) -> bool:
        return self.statistics() is not None


class _BatchFunction(_Function):
    keeps_layout, autocasts = True, False


FUNCTIONS = {**dict.fromkeys(known.NORM_FUNCTIONS, _Function), "batch_norm": _BatchFunction}


class _Synchronised(_Batch):
    def original(self, x: Any) -> Any:
        return call_once(self.layer, self.layer.forward, x)

    @staticmethod
    def engine(layer: Any, x: Any, activation: Any, residual: Any, **more: Any) -> Any:
        if more.keys() - {"overwrite"}:
            return None
        if residual is not None and activation is not None and activation.fused[0] != "relu":
            # The backward pass may keep the residual, which the model is free to change.
            residual = residual.clone()
        # All ranks must send the same messages, so no input is left to PyTorch's layer.
        x = prepare(x, "batch")
        return _sync.SyncBatchNorm.forward(layer, x, activation=activation, residual=residual)


class _Written(Norm):
    formula: _written.Formula
    keeps_layout = True

    def original(self, x: Any) -> Any:
        return self.formula.as_written(self.layer, x)

    def statistics(self) -> Any:
        return tables_of(self.layer)[1].get(self.formula.mean or "")


def _running_mean(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tracks = function.__name__ in ("batch_norm", "instance_norm")
    return (args[0] if args else kwargs.get("running_mean")) if tracks else None


@IdCache
def is_norm_class(kind: type) -> bool:
    """Whether a class that is not exactly one of PyTorch's may compute a norm itself."""
    if issubclass(kind, (*known.NORM_LAYERS, BatchNormBase, InstanceNormBase, *folded.CLASSES)):
        return True
    return _written.may_be_norm(kind) or calls_function(kind)


def calls_function(kind: type) -> bool:
    return not known.NORM_FUNCTIONS.isdisjoint(_written.names(kind))


def is_norm(module: nn.Module) -> bool:
    """Whether `module` is a norm, or may compute one in its own code."""
    return type(module) in known.NORM_LAYERS or is_norm_class(type(module))


def following(module: Any) -> tuple[str, ...] | None:
    """The children that `finder` would name for a usual input, or `None` if it finds no norm."""
    kind = type(module)
    if kind is SyncBatchNormAct or (is_timms(module) and _plain_base(kind)):
        return "drop", "act"
    if kind.forward is _sync.SyncBatchNorm.forward:
        return () if module.activation is None else None
    if base_of(kind.forward, kind) is not None:
        return ()
    return (
        getattr(_written.guess(module), "following", None) if _written.may_be_norm(kind) else None
    )


def takes(module: nn.Module, operand: str) -> bool:
    """Whether the engine has a `scale`, or a `branch`, for this norm."""
    if isinstance(module, (BatchNormBase, InstanceNormBase, *folded.CLASSES, nn.GroupNorm)):
        return operand == "scale" and isinstance(module, nn.GroupNorm)
    return not (
        _written.may_be_norm(type(module)) and getattr(_written.guess(module), "mean", None)
    )


Found = tuple[Norm, tuple[str, ...]] | None
"""A norm of another class than PyTorch's, and the children that its output then goes through."""


def finder(module: nn.Module) -> Callable[[Any, Any], Found] | None:
    """What finds the norm in a call to a module of this class, while it has this `forward`."""
    kind = type(module)
    if kind in folded.CLASSES:
        return folded.through
    if not is_norm_class(kind):
        return None
    if is_timms(module) and _plain_base(kind):
        # Following its code gives the same, but costs a small network a tenth of its speed.
        return _finder_of(nn.BatchNorm2d, ("drop", "act"))
    if kind.forward is _sync.SyncBatchNorm.forward or kind is SyncBatchNormAct:
        return _of_synchronised
    if (base := base_of(kind.forward, kind)) is not None:
        return _finder_of(base, ())
    return _of_written if _written.may_be_norm(kind) else None


def _finder_of(base: type, following: tuple[str, ...]) -> Callable[[Any, Any], Found]:
    return functools.partial(as_layer, LAYERS[base], known.LAYERS[base].places, following)


def _of_synchronised(module: Any, value: Any) -> Found:
    if type(module) is SyncBatchNormAct:
        return _Synchronised(module, value), ("drop", "act")
    return (_Synchronised(module, value), ()) if module.activation is None else None


def _of_written(module: Any, value: Any) -> Found:
    x = value.like() if type(value) is Sum else None
    if x is None:
        x = value.value if type(value) is Output else force(value)
    formula = _written.match(module, x) if type(x) is Tensor else None
    if not isinstance(formula, _written.Formula):
        if formula and Norm.journal is not None:
            Norm.journal.unproved(module, formula)
        return None
    norm = _Written(module, value)
    norm.formula, norm.engine = formula, formula.engine_for(x)
    norm.keeps_type = formula.dtype == x.dtype
    return norm, formula.following


def base_of(function: Any, kind: type) -> type[nn.Module] | None:
    """The class of PyTorch's that a subclass computes as, when it calls this `forward`."""
    base = _plain_base(kind)
    return base if base is not None and function is base.forward else None


@IdCache
def _plain_base(kind: type) -> type[nn.Module] | None:
    base = next((base for base in kind.__mro__ if base in known.NORM_LAYERS), None)
    lookups = ("__getattr__", "__getattribute__", *_READ)
    is_plain = all(getattr(kind, name, None) is getattr(base, name, None) for name in lookups)
    return base if is_plain else None


def of_inherited(function: Any, module: nn.Module, value: Any) -> Norm | None:
    base = base_of(function, type(module))
    if base is None or not known.LAYERS[base].places.are_trusted():
        return None
    return LAYERS[base](module, value)


def call_once(
    layer: nn.Module, callee: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch's own code for a layer, which in a recomputation updates only copies of the state."""
    x, buffers = force(value), tables_of(layer)[1]
    mean: Any = buffers.get("running_mean") if layer.training and may_repeat() else None
    if mean is None or isinstance(layer, FusedNorm) or not is_repeat(mean):
        return call_plainly(callee, x, *args, **kwargs)
    state = {name: tensor for name in STATE if (tensor := buffers.get(name)) is not None}
    with without_dispatch_modes():
        for name, tensor in state.items():
            setattr(layer, name, tensor.clone())
    try:
        return call_plainly(callee, x, *args, **kwargs)
    finally:
        for name, tensor in state.items():
            setattr(layer, name, tensor)


def call_function_once(call: tuple[Any, Any, dict[str, Any]], x: Any) -> Any:
    """The same for one of PyTorch's functions, and its arguments after the input."""
    function, args, kwargs = call
    mean = _running_mean(*call)
    if type(mean) is Tensor and may_repeat() and is_repeat(mean):
        args = (*(tensor.clone() for tensor in args[:2]), *args[2:])
        kwargs = {name: one.clone() if name in STATE else one for name, one in kwargs.items()}
    return call_plainly(function, x, *args, **kwargs)
