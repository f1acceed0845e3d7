"""What rewritten code does with a call to one of PyTorch's own layers or functions.

A small model spends a tenth of its time here, so the usual paths make few Python calls.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit.torch._activation import Resolved, reader_of
from normkit.torch._convert import folded, known
from normkit.torch._convert.running import norms
from normkit.torch._convert.running.arithmetic import add_to_norm
from normkit.torch._convert.running.trust import (
    agreed,
    call_plainly,
    is_bare,
    is_plain,
    is_unobserved,
)
from normkit.torch._convert.running.waiting import Norm, Output, Viewed, Waiting, force
from normkit.torch._private import run_linear

Route = Callable[..., Any]
"""It takes the callee and then the call's arguments, of which the first may be waiting."""

_TAKE_ACTIVATIONS = (Norm, Viewed)
_ONLY_TENSORS = {Tensor}


def route_of(kind: type, found: known.Known) -> Route:
    makers = {"norm": _norm, "activation": _activation, "linear": _linear, "pool": _unfused}
    return makers.get(found.role, _idle)(kind, found)


def _unfused(kind: type, found: known.Known) -> Route:
    return call_plainly


def _norm(kind: type, found: known.Known) -> Route:
    places, waiting = found.places, norms.LAYERS[found.name]

    def route(layer: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and agreed(is_bare(layer, places)):
            return waiting(layer, value)
        return norms.call_once(layer, layer, value, *args, **kwargs)

    return route


def _activation(kind: type, found: known.Known) -> Route:
    places, read = found.places, reader_of(kind)

    def route(layer: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_own = not (args or kwargs) and is_bare(layer, places)
        if isinstance(value, _TAKE_ACTIVATIONS) and agreed(is_own):
            activation: Resolved | None = read(layer)
            if activation is not None:
                return value.run(activation, (layer, args, kwargs))
        x = force(value)
        if is_own and type(x) is Tensor:
            return layer.forward(x)
        return call_plainly(layer, x, *args, **kwargs)

    return route


def _idle(kind: type, found: known.Known) -> Route:
    places, is_identity = found.places, found.role == "identity"

    def route(layer: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_idle = is_identity or known.is_idle_dropout(layer.p, layer.training)
        if is_idle and not (args or kwargs):
            if isinstance(value, Waiting):
                # A layer that is to fold waits under observers too.
                if agreed(places.are_trusted() and is_plain(layer)):
                    return value
            elif type(value) is Tensor and is_bare(layer, places):
                return value
        return call_plainly(layer, value, *args, **kwargs)

    return route


def _linear(kind: type, found: known.Known) -> Route:
    places = found.places

    def route(layer: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = force(value)
        if args or kwargs:
            pass
        elif folded.MARK in layer.__dict__:
            # Exporting wraps every module's call, which need not keep a layer from folding.
            is_own = places.are_trusted() or torch.compiler.is_exporting()
            if is_own and isinstance(x, Tensor) and is_plain(layer):
                return folded.Linear(layer, x)
        elif type(x) is Tensor and is_bare(layer, places):
            output = Output()
            y = output.value = run_linear(layer, x)
            return output if type(y) is Tensor else y
        return call_plainly(layer, x, *args, **kwargs)

    return route


def call_function(found: known.Known, function: Any, value: Any, args: Any, kwargs: Any) -> Any:
    if found.role == "cat":
        return _concatenate(function, value, args, kwargs)
    fused = None
    if found.role == "norm":
        if agreed(found.places.are_trusted() and is_unobserved()):
            return norms.of_function(function, found.name, value, args, kwargs)
        return norms.call_function_once((function, args, kwargs), force(value))
    if isinstance(value, Waiting) and found.places.are_trusted():
        if found.role == "activation":
            activation = known.read_activation(found, args, kwargs)
            fused = activation and value.run(activation, (function, args, kwargs))
        elif found.role == "dropout":
            fused = value if known.is_idle_dropout(*args, **kwargs) else None
        elif len(args) == 1 and not kwargs and isinstance(value, Norm):
            fused = add_to_norm(value, args[0], (function, args, kwargs), True)
    return call_plainly(function, value, *args, **kwargs) if fused is None else fused


def _concatenate(function: Any, tensors: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A concatenation is as fresh as a convolution's output."""
    is_own = type(tensors) in (list, tuple) and set(map(type, tensors)) == _ONLY_TENSORS
    if not (is_own and "out" not in kwargs and is_unobserved()):
        return call_plainly(function, tensors, *args, **kwargs)
    output = Output()
    output.value = function(tensors, *args, **kwargs)
    return output


def is_in_place(callee: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `callee` is an activation that returns its own input, changed."""
    layer = known.LAYERS.get(type(callee))
    if layer is not None:
        is_own = layer.role == "activation" and agreed(
            layer.places.are_trusted() and is_plain(callee)
        )
        return is_own and getattr(callee, "inplace", False) is True
    found = known.FUNCTIONS.get(id(callee))
    if found is None or found.role != "activation" or not found.places.hold():
        return False
    return found.name.endswith("_") or kwargs.get("inplace") is True
