"""What rewritten methods call: a norm waits here for the add and the activation that follow it.

A `Pending` has one owner and never leaves the method that began it. Each function takes any value
in its place, and then does just what the original code did.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as hooks

from normkit._call import ACTIVATIONS
from normkit.torch import functional
from normkit.torch._activation import Resolved, is_fusable, resolve
from normkit.torch._convert.layers import Converted, FoldedBatchNorm, SyncBatchNorm, prepare

NORMS = (Converted, FoldedBatchNorm)

FUNCTIONS: dict[Any, tuple[Callable[..., Tensor], str]] = {
    F.batch_norm: (functional.batch_norm, "batch"),
    F.instance_norm: (functional.instance_norm, "instance"),
    F.group_norm: (functional.group_norm, "group"),
    F.layer_norm: (functional.layer_norm, "layer"),
    F.rms_norm: (functional.rms_norm, "rms"),
}

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)

# Layers that change neither their input nor anything else.
PURE = (
    *(nn.Identity, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
)


def _method(name: str) -> Callable[..., Any]:
    def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    call.__name__ = name
    return call


METHODS = {name: _method(name) for name in ("relu", "relu_", "sigmoid", "tanh", "add", "add_")}
iadd = operator.iadd

# Whether each is in place.
ADDS: dict[Any, bool] = {torch.add: False, METHODS["add"]: False, METHODS["add_"]: True, iadd: True}

# The activation, and the arguments after the input. Those that are always in place have none.
ACTIVATION_FUNCTIONS: dict[Any, tuple[str, tuple[str, ...]]] = {
    F.relu: ("relu", ("inplace",)),
    F.relu6: ("relu6", ("inplace",)),
    F.silu: ("silu", ("inplace",)),
    F.hardswish: ("hardswish", ("inplace",)),
    F.hardsigmoid: ("hardsigmoid", ("inplace",)),
    F.leaky_relu: ("leaky_relu", ("negative_slope", "inplace")),
    F.leaky_relu_: ("leaky_relu", ("negative_slope",)),
    F.elu: ("elu", ("alpha", "inplace")),
    F.gelu: ("gelu", ("approximate",)),
    **{f: ("relu", ()) for f in (torch.relu, torch.relu_, METHODS["relu"], METHODS["relu_"])},
    **{f: ("sigmoid", ()) for f in (torch.sigmoid, F.sigmoid, METHODS["sigmoid"])},
    **{f: ("tanh", ()) for f in (torch.tanh, F.tanh, METHODS["tanh"])},
}
_NEED_ONLY_SIGNS = ("relu", "leaky_relu", "clamped_relu")
_IN_PLACE = (torch.relu_, F.leaky_relu_, METHODS["relu_"], METHODS["add_"])


class Pending:
    """A norm call that has not run."""

    def __init__(self, norm: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.norm, self.args, self.kwargs = norm, args, kwargs
        self.x: Any = x
        self.residual: Tensor | None = None

    def run(self, activation: Resolved | None) -> Tensor:
        call: Any = self.norm.fused if isinstance(self.norm, nn.Module) else self.norm
        x, residual, self.x, self.residual = self.x, self.residual, None, None
        y: Tensor = call(x, *self.args, activation=activation, residual=residual, **self.kwargs)
        return y

    def activate(self, activation: Resolved) -> Tensor | None:
        # The backward pass would keep the residual, which the model is free to change.
        if self.residual is not None and torch.is_grad_enabled():
            assert activation.fused is not None
            if activation.fused[0] not in _NEED_ONLY_SIGNS:
                return None
        return self.run(activation)

    def accepts(self, residual: Any, in_place: bool) -> bool:
        """Whether the sum has the shape, type and layout of the norm's output."""
        x = self.x
        return (
            self.residual is None
            and type(residual) is Tensor
            and residual.layout == x.layout
            and not residual.is_nested
            and residual.dtype == x.dtype
            and residual.device == x.device
            and residual.shape == x.shape
            and (in_place or residual.stride() == x.stride())
        )


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling `module` would only run the `forward` of its class."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or type(module).__call__ is not nn.Module.__call__
        or ("forward" in module.__dict__ and not _has_our_forward(module))
    )


def _has_our_forward(module: nn.Module) -> bool:
    return is_sequence(module) and is_rewritten(module.forward)


def is_rewritten(method: Any) -> bool:
    # The mark names its function, since `functools.wraps` copies it to others.
    function = getattr(method, "__func__", None)
    return function is not None and getattr(function, "normkit_mark", None) is function


def is_sequence(module: Any) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def begin(callee: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`callee(x, ...)`, which waits if it is a norm, or a sequence that ends in one."""
    if isinstance(callee, nn.Module):
        if args or kwargs or not is_unobserved(callee):
            return callee(x, *args, **kwargs)
        if is_sequence(callee) and type(x) is Tensor:
            return _through(callee, x)
        if isinstance(callee, NORMS) and callee.activation is None:
            prepared = callee.prepare(x)
            if prepared is not None:
                return Pending(callee, prepared, (), {})
    elif _is_function(callee) and callee in FUNCTIONS:
        ours, kind = FUNCTIONS[callee]
        prepared = prepare(x, kind)
        if prepared is not None:
            return Pending(ours, prepared, args, kwargs)
    return callee(x, *args, **kwargs)


def force(value: Any) -> Any:
    # One that has run is left only in a variable that nothing reads again.
    return value.run(None) if isinstance(value, Pending) and value.x is not None else value


def feed(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`callee(value, ...)`, fused if `callee` is an activation, an add or nothing at all."""
    if isinstance(value, Pending):
        fused = _fuse(callee, value, args, kwargs)
        if fused is not None:
            return fused
    return callee(force(value), *args, **kwargs)


def change(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`value`, after the statement `callee(value, ...)`."""
    if isinstance(value, Pending) and is_in_place(callee, kwargs):
        fused = _fuse(callee, value, args, kwargs)
        if fused is not None:
            return fused
    value = force(value)
    callee(value, *args, **kwargs)
    return value


def is_in_place(callee: Any, kwargs: dict[str, Any]) -> bool:
    if isinstance(callee, nn.Module):
        return is_fusable(callee) and getattr(callee, "inplace", False) is True
    return kwargs.get("inplace") is True or callee in _IN_PLACE


def add(left: Any, right: Any) -> Any:
    """`left + right`, of which one may be waiting."""
    value, other = (right, left) if isinstance(right, Pending) else (left, right)
    if isinstance(value, Pending) and value.accepts(other, False):
        value.residual = other
        return value
    return force(left) + force(right)


def before(callee: Any, value: Any) -> Any:
    """`value`, which goes on waiting only if a call to `callee` cannot tell."""
    if isinstance(value, Pending) and is_independent(callee, value.norm):
        return value
    return force(value)


def is_independent(callee: Any, norm: Any) -> bool:
    if not (isinstance(callee, nn.Module) and isinstance(norm, nn.Module)):
        return False
    if not is_unobserved(callee):
        return False
    if is_sequence(callee):
        return all(is_independent(layer, norm) for layer in callee)  # type: ignore[attr-defined]
    if isinstance(callee, NORMS):
        # Two collectives must keep their order, whatever hooks one rank has.
        synchronised = isinstance(callee, SyncBatchNorm)
        mean = callee._buffers.get("running_mean")
        return not synchronised and (mean is None or mean is not norm._buffers.get("running_mean"))
    return type(callee) in PURE


def sequence(self: nn.Sequential, input: Any) -> Any:
    """`nn.Sequential.forward`."""
    return force(_through(self, input))


def _through(layers: Any, value: Any) -> Any:
    for layer in layers:
        fused = _fuse(layer, value, (), {}) if isinstance(value, Pending) else None
        if fused is not None:
            value = fused
        elif isinstance(layer, (*NORMS, nn.Sequential)):
            value = begin(layer, force(value))
        else:
            value = layer(force(value))
    return value


def _is_function(callee: Any) -> bool:
    return isinstance(callee, (type(force), type(len)))


def _fuse(callee: Any, value: Pending, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`callee(value, ...)`, or `None` if that does not fuse."""
    if isinstance(callee, nn.Module):
        if args or kwargs or not is_unobserved(callee):
            return None
        if is_fusable(callee):
            return value.activate(Resolved(*resolve(callee)))
        if type(callee) is nn.Identity:
            return value
        idle = type(callee) in DROPOUTS and (not callee.training or callee.p == 0)
        return value if idle else None
    if not _is_function(callee):
        return None
    if callee in ADDS:
        if len(args) != 1 or kwargs or not value.accepts(args[0], ADDS[callee]):
            return None
        value.residual = args[0]
        return value
    activation = _read_function(callee, args, kwargs) if callee in ACTIVATION_FUNCTIONS else None
    return None if activation is None else value.activate(activation)


def _read_function(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resolved | None:
    name, parameters = ACTIVATION_FUNCTIONS[callee]
    if len(args) > len(parameters) or any(key not in parameters[len(args) :] for key in kwargs):
        return None
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    approximation = given.get("approximate", "none")
    if approximation not in ("none", "tanh"):
        return None
    fused = ACTIVATIONS["gelu_tanh" if approximation == "tanh" else name]
    assert fused is not None
    setting = given.get("negative_slope", given.get("alpha", fused[1]))
    return Resolved((fused[0], setting, fused[2])) if isinstance(setting, (int, float)) else None
