"""What rewritten code does with a call to one of PyTorch's functions that is no norm."""

from typing import Any

from torch import Tensor

from normkit._native import (
    Output,
    add_to_norm,
    agreed,
    call_plainly,
    is_idle_dropout,
    is_plain,
    is_unobserved,
)
from normkit.torch._convert import known

_ONLY_TENSORS = {Tensor}


def call_function(found: known.Known, step: Any, value: Any) -> Any:
    """`step` is the function and its other arguments. Unless it concatenates, `value` waits."""
    function, args, kwargs = step
    if found.role == "cat":
        is_own = type(value) in (list, tuple) and set(map(type, value)) == _ONLY_TENSORS
        if is_own and "out" not in kwargs and is_unobserved():
            # A concatenation is as fresh as a convolution's output.
            return Output(function(value, *args, **kwargs))
    elif not found.places.are_trusted():
        pass
    elif found.role == "activation":
        if activation := known.read_activation(found, args, kwargs):
            return value.run(activation, step)
    elif found.role == "dropout":
        if is_idle_dropout(*args, **kwargs):
            return value
    elif len(args) == 1 and not kwargs and add_to_norm(value, args[0], step, True):
        return value
    return call_plainly(function, value, *args, **kwargs)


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
