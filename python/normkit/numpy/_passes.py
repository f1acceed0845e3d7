"""The forward pass that every norm shares, and the backward pass."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from normkit import _native
from normkit._call import bad_type, bad_value
from normkit._native import INPUTS, Spec
from normkit.numpy._arguments import Array, as_array

_GRADIENTS = tuple(f"d{name}" for name in INPUTS[: INPUTS.index("mask")])
_X, _RESIDUAL, _MASK = map(INPUTS.index, ("x", "residual", "mask"))
_MODULATIONS = tuple(map(INPUTS.index, ("scale", "shift", "gate")))


class _Common(NamedTuple):
    dx: Array | None
    dweight: Array | None
    dbias: Array | None
    dresidual: Array | None
    dslopes: Array | None


class Gradients(_Common):
    """What `backward` returns. A gradient is `None` if its input was absent or not wanted.

    It is a tuple of the five that every norm can have. The others are only attributes.
    """

    dscale: Array | None = None
    dshift: Array | None = None
    dbranch: Array | None = None
    dgate: Array | None = None


class Saved:
    """What a forward call leaves for `backward`.

    It refers to `x` and the parameters without copying them, so leave those unchanged until then.
    """

    __slots__ = ("_arrays", "_present", "_record", "_unexpanded")

    def __init__(self) -> None:
        self._record: _native.Record | None = None
        self._arrays: tuple[Array | None, ...] = ()
        self._present: tuple[bool, ...] = ()
        self._unexpanded: dict[int, Array] = {}


def run(
    spec: Spec,
    inputs: tuple[Any, ...],
    saved: Saved | None,
    mask: Any = None,
    offsets: Any = None,
    **operands: Any,
) -> tuple[Array, Array]:
    """Returns the output and, after an add, the total. `inputs` are the first of `INPUTS`."""
    if mask is not None or offsets is not None:
        inputs += (*[None] * (_MASK - len(inputs)), mask, offsets)
    for values in inputs:
        if values is not None and type(values) is not np.ndarray:
            inputs = tuple(map(as_array, INPUTS, inputs))
            break
    if saved is not None:
        if not isinstance(saved, Saved):
            raise bad_type("saved", "a Saved", type(saved).__name__)
        operands["save"] = True
        if (out := operands["out"]) is not None or len(inputs) > _MASK:
            # The backward pass needs the values that `out` replaces, and the mask as it is now.
            inputs = tuple(
                v.copy("K") if v is not None and (at >= _MASK or np.may_share_memory(v, out)) else v
                for at, v in enumerate(inputs)
            )
    unexpanded: dict[int, Array] = {}
    try:
        y, record, total = _native.numpy_forward(spec, inputs, operands)
    except NotImplementedError:
        unexpanded = {at: v for at, v in enumerate(inputs) if at in _MODULATIONS and v is not None}
        inputs = tuple(
            _expanded(spec, INPUTS[at], v, inputs[_X]) if at in unexpanded else v
            for at, v in enumerate(inputs)
        )
        y, record, total = _native.numpy_forward(spec, inputs, operands)
    if saved is not None and record is not None:
        kept = list(inputs)
        kept[_X] = inputs[_X] if total is None else total
        kept[_RESIDUAL] = inputs[_RESIDUAL] if record.needs_residual else None
        saved._record, saved._arrays, saved._unexpanded = record, tuple(kept), unexpanded
        saved._present = tuple([values is not None for values in inputs[:_MASK]])
    return y, total


def backward(
    saved: Saved,
    dy: ArrayLike,
    *,
    dtotal: ArrayLike | None = None,
    wanted: Collection[str] | None = None,
    out: Array | None = None,
) -> Gradients:
    """The gradients of the call that filled `saved`, given `dy`, that of its output.

    After an add, `dtotal` is that of the total. `wanted` names the gradients to compute, by default
    all. `dx` goes to `out`.
    """
    if not isinstance(saved, Saved) or saved._record is None:
        raise bad_value("saved", "a Saved that a forward call has filled", "none")
    flags = saved._present
    if wanted is not None:
        names = {wanted} if isinstance(wanted, str) else set(wanted)
        if not names <= set(_GRADIENTS):
            raise bad_value("wanted", f"some of {', '.join(_GRADIENTS)}", wanted)
        flags = tuple(f and name in names for f, name in zip(flags, _GRADIENTS, strict=False))
    if out is not None and not flags[0]:
        raise bad_value("wanted", "dx, which `out` is for", wanted)
    dy, dtotal = as_array("dy", dy), as_array("dtotal", dtotal)
    found = _native.numpy_backward(
        saved._record, saved._arrays, flags, dy=dy, dtotal=dtotal, dx=out
    )
    gradients = Gradients(*(*found, None)[:5])
    for index, gradient in enumerate(found[5:], 5):
        if gradient is not None:
            original = saved._unexpanded.get(index)
            summed = gradient if original is None else _summed_like(gradient, original)
            setattr(gradients, _GRADIENTS[index], summed)
    return gradients


def _expanded(spec: Spec, name: str, values: Array, x: Array) -> Array:
    """A scale, shift or gate that broadcasts in a way of its own, in one that the engine walks."""
    if spec.kind != "group":
        # The arithmetic is in float32, so a half x is no reason to round them further.
        is_wider = x.itemsize == 2 and values.dtype != x.dtype
        return np.broadcast_to(values, x.shape).astype(np.float32 if is_wider else x.dtype)
    whole = (0, spec.channel_axis % x.ndim)
    shape = [size if axis in whole else 1 for axis, size in enumerate(x.shape)]
    if list(np.broadcast_shapes(values.shape, tuple(shape))) != shape:
        raise bad_value(name, f"a shape that broadcasts to {shape}", list(values.shape))
    return np.broadcast_to(values, shape)


def _summed_like(gradient: Array, original: Array) -> Array:
    sizes = (1,) * (gradient.ndim - original.ndim) + original.shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    summed = gradient.sum(axes, np.float64)
    return np.asarray(summed).reshape(original.shape).astype(original.dtype)
