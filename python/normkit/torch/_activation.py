"""PyTorch's ways of writing an activation, read as the ones that fuse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._call import ACTIVATIONS, PRELU, Fused, bad_value, named_activation


class Resolved(NamedTuple):
    """An activation, and PReLU's slopes."""

    fused: Fused | None
    slopes: Tensor | None = None


Activation = str | nn.Module | Callable[[Tensor], Tensor] | Resolved | None


def _hardtanh(module: nn.Hardtanh) -> Fused:
    if module.min_val != 0:
        raise bad_value("activation", "a Hardtanh whose min_val is 0", module)
    return "clamped_relu", module.max_val, 0.0


def _gelu(module: nn.GELU) -> Fused | None:
    if module.approximate not in ("none", "tanh"):
        raise bad_value("activation", "a GELU whose approximation is 'none' or 'tanh'", module)
    return ACTIVATIONS["gelu_tanh" if module.approximate == "tanh" else "gelu"]


# Keyed by `forward`, so that a subclass counts only while it computes the same thing.
_MODULES: dict[Any, Callable[[Any], Fused | None]] = {
    nn.Identity.forward: lambda _: None,
    nn.ReLU.forward: lambda _: ACTIVATIONS["relu"],
    nn.LeakyReLU.forward: lambda module: ("leaky_relu", module.negative_slope, 0.0),
    nn.Hardtanh.forward: _hardtanh,
    nn.PReLU.forward: lambda _: PRELU,
    nn.ELU.forward: lambda module: ("elu", module.alpha, 0.0),
    nn.Sigmoid.forward: lambda _: ACTIVATIONS["sigmoid"],
    nn.Tanh.forward: lambda _: ACTIVATIONS["tanh"],
    nn.Hardsigmoid.forward: lambda _: ACTIVATIONS["hardsigmoid"],
    nn.Hardswish.forward: lambda _: ACTIVATIONS["hardswish"],
    nn.SiLU.forward: lambda _: ACTIVATIONS["silu"],
    nn.GELU.forward: _gelu,
}

_FUNCTIONS: dict[Any, Fused | None] = {
    getattr(namespace, name): fused
    for namespace in (torch, nn.functional)
    for name, fused in ACTIVATIONS.items()
    if hasattr(namespace, name)
}


def resolve(activation: Activation) -> tuple[Fused | None, Tensor | None]:
    """The activation, and PReLU's slopes."""
    if activation is None:
        return None, None
    if isinstance(activation, str):
        return named_activation(activation), None
    if isinstance(activation, nn.Module):
        read = _MODULES.get(type(activation).forward)
        if read is not None and "forward" not in activation.__dict__:
            fused = read(activation)
            return fused, activation.weight if isinstance(activation, nn.PReLU) else None
    elif isinstance(activation, Resolved):
        return activation
    elif callable(activation) and activation in _FUNCTIONS:
        return _FUNCTIONS[activation], None
    expected = (
        "the name of one, or an instance of torch.nn's ReLU, LeakyReLU, ReLU6, PReLU, ELU, Sigmoid,"
        " Tanh, Hardsigmoid, Hardswish, SiLU or GELU with its forward unchanged"
    )
    raise bad_value("activation", expected, repr(activation))


def reader_of(kind: type[nn.Module]) -> Callable[[Any], Fused | None]:
    """Reads modules of one of PyTorch's classes, and raises on settings that do not fuse."""
    return _MODULES[kind.forward]


def fuses(module: nn.Module) -> bool:
    """Whether one of PyTorch's activations has settings that fuse."""
    try:
        reader_of(type(module))(module)
    except ValueError:
        return False
    return True
