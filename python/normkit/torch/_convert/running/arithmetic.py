"""The modulation and the tensor methods of rewritten code, on values that may be waiting."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from normkit._native import Waiting, add_to_norm, broadcasts, force, is_beside
from normkit.torch._convert import known
from normkit.torch._convert.running.waiting import Norm

PLAIN = (Tensor, nn.Parameter)

# The steps of the native `add` and `add_in_place`.
add_after, add_into = operator.add, operator.iadd


def add_before(value: Any, other: Any) -> Any:
    return other + value


def _modulated(y: Any, scale: Any, one: Any, is_one_first: bool, *index: Any) -> Any:
    factor = one + scale if is_one_first else scale + one
    return y * (factor[index[0]] if index else factor)


def modulate(value: Any, scale: Any, one: Any, is_one_first: bool, *index: Any) -> Any:
    """`value * (1 + scale)[index]`."""
    x = value.like() if isinstance(value, Norm) and not value.has_absorbed else None
    if x is not None and type(scale) in PLAIN and known.OPERATORS.are_trusted():
        part = scale[index[0]] if index else scale
        if broadcasts(part, x):
            step: Any = _modulated, (scale, one, is_one_first, *index), {}
            value.absorb_scale(step, part)
            return value
    return _modulated(force(value), scale, one, is_one_first, *index)


def fuse_method(value: Waiting, found: known.Known, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a method that is no view, or `None` if the value cannot wait for it."""
    name = found.name
    step = known.by_method(name), args, kwargs
    if found.role == "activation":
        activation = known.read_activation(found, args, kwargs)
        return activation and value.run(activation, step)
    if found.role == "add":
        is_added = len(args) == 1 and not kwargs and add_to_norm(value, args[0], step, True)
        return value if is_added else None
    x = value.like()
    if x is None:
        return None
    if name == "contiguous":
        return value if not (args or kwargs) and x.is_contiguous() else None
    targets = (*args, *kwargs.values(), *[torch.float32] * (name == "float"))
    return value if targets and all(_has(x, target) for target in targets) else None


def _has(x: Tensor, target: Any) -> bool:
    """Whether a cast to `target` returns x itself."""
    if isinstance(target, torch.dtype | torch.device):
        return target in (x.dtype, x.device)
    return is_beside(target, x)
