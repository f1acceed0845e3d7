"""The operators and tensor methods of rewritten code, on values that may be waiting."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._convert import known
from normkit.torch._convert.folded import Linear
from normkit.torch._convert.running.trust import agreed, is_unobserved
from normkit.torch._convert.running.waiting import Norm, Product, Step, Sum, Viewed, Waiting, force

PLAIN = (Tensor, nn.Parameter)


def _is_beside(tensor: Any, x: Tensor) -> bool:
    """Whether `tensor` is a plain one that leaves the type of x as it is."""
    return (
        type(tensor) in PLAIN
        and tensor.dtype == x.dtype
        and tensor.device == x.device
        and tensor.layout == x.layout
        and not tensor.is_nested
    )


def _broadcasts(tensor: Any, x: Tensor) -> bool:
    """Whether `tensor` leaves the shape, the type and the layout of x as they are."""
    return _is_beside(tensor, x) and _fits(tensor.shape, x.shape)


@functools.lru_cache
def _fits(shape: torch.Size, whole: torch.Size) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in sizes)


def add_to_norm(norm: Any, other: Any, step: Step, keeps_layout: bool) -> Norm | None:
    """`norm + other`, if that can go on waiting. The left operand's layout is the sum's."""
    x = norm.like() if isinstance(norm, Norm) and norm.residual is None else None
    if x is None or not known.ADD.places.are_trusted():
        return None
    if "scale" in norm.more and "shift" not in norm.more and keeps_layout and _broadcasts(other, x):
        return norm.absorb(step, shift=other)  # type: ignore[no-any-return]
    if _is_beside(other, x) and other.shape == x.shape:
        is_laid_out = keeps_layout or (other.stride() == x.stride() and _is_kept(norm, x))
        return norm.absorb(step, other) if is_laid_out else None
    return None


def _is_kept(norm: Norm, x: Tensor) -> bool:
    """Whether the norm's output has the strides of x."""
    return x.is_contiguous() or (norm.keeps_layout and x.movedim(1, -1).is_contiguous())


def _add_to(value: Any, other: Any) -> Any:
    return other + value


def add(left: Any, right: Any) -> Any:
    """`left + right`."""
    if isinstance(left, Norm) and left.value is None:
        other = force(right)
        return add_to_norm(left, other, (operator.add, (other,), {}), True) or left.run() + other
    if type(left) is not Product:
        left = force(left)
    if isinstance(right, Norm) and right.value is None:
        other = force(left)
        return add_to_norm(right, other, (_add_to, (other,), {}), False) or other + right.run()
    if type(right) is not Product or type(left) is Product:
        right = force(right)
    branch: Any
    x, branch = (right, left) if type(left) is Product else (left, right)
    gate = None
    if type(branch) is Product and branch.value is None:
        gate, branch = sorted(branch.factors, key=Tensor.numel)
    is_fusable = (
        type(x) is Tensor
        and x.is_floating_point()
        and _is_beside(branch, x)
        and not x.is_nested
        and branch.shape == x.shape
        and (gate is None or _broadcasts(gate, x))
        and x.is_contiguous()
        # The left side decides the layout of a sum.
        and (x is left or branch.is_contiguous())
    )
    if is_fusable and agreed(is_unobserved() and known.ADD.places.are_trusted()):
        return Sum(left, right, (x, branch, gate))
    return force(left) + force(right)


def add_in_place(left: Any, right: Any) -> Any:
    """`left += right`."""
    other = force(right)
    total = add_to_norm(left, other, (operator.iadd, (other,), {}), True)
    return total or operator.iadd(force(left), other)  # type: ignore[no-untyped-call]


def multiply(left: Any, right: Any) -> Any:
    """`left * right`, which may be a gate and its branch."""
    if type(left) in PLAIN and type(right) in PLAIN and agreed(is_unobserved()):
        return Product(left, right)
    return left * right


def _modulated(y: Any, scale: Any, one: Any, is_one_first: bool, *index: Any) -> Any:
    factor = one + scale if is_one_first else scale + one
    return y * (factor[index[0]] if index else factor)


def modulate(value: Any, scale: Any, one: Any, is_one_first: bool, *index: Any) -> Any:
    """`value * (1 + scale)[index]`."""
    x = value.like() if isinstance(value, Norm) and not value.steps else None
    if x is not None and type(scale) in PLAIN and known.ADD.places.are_trusted():
        part = scale[index[0]] if index else scale
        if _broadcasts(part, x):
            step: Step = _modulated, (scale, one, is_one_first, *index), {}
            # The original keeps `1 + scale` for its backward pass, and so may change `scale`.
            return value.absorb(step, scale=part.clone() if torch.is_grad_enabled() else part)
    return _modulated(force(value), scale, one, is_one_first, *index)


def method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """`value.name(*args, **kwargs)`."""
    found = known.METHODS[name]
    if isinstance(value, Waiting) and value.value is None and found.places.are_trusted():
        fused = _fused_method(value, found, args, kwargs)
        if fused is not None:
            return fused
    return getattr(force(value), name)(*args, **kwargs)


def _fused_method(value: Waiting, found: known.Known, args: Any, kwargs: dict[str, Any]) -> Any:
    name = found.name
    step = known.by_method(name), args, kwargs
    if found.role == "activation":
        activation = known.read_activation(found, args, kwargs)
        return activation and value.run(activation, step)
    if name in known.VIEWS:
        is_viewable = isinstance(value, Norm | Linear | Viewed) and not kwargs
        return Viewed(value, name, args) if is_viewable else None
    if found.role == "add":
        return add_to_norm(value, args[0], step, True) if len(args) == 1 and not kwargs else None
    x = value.like()
    if x is None:
        return None
    if name == "contiguous":
        return value if not (args or kwargs) and x.is_contiguous() else None
    targets = (torch.float32,) if name == "float" else (*args, *kwargs.values())
    return value if targets and all(_has(x, target) for target in targets) else None


def _has(x: Tensor, target: Any) -> bool:
    """Whether a cast to `target` returns x itself."""
    if isinstance(target, torch.dtype | torch.device):
        return target in (x.dtype, x.device)
    return type(target) in PLAIN and _is_beside(target, x)
