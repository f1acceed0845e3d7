"""Norms on NumPy arrays: `y = act(weight * xh + bias + residual)`.

Every function returns `y`, in the type of `x` and, for channels first or last, its memory layout.
They share these keywords:

- `activation`: a name such as `"relu"` or `"gelu_tanh"`, or a name with its settings:
  `("leaky_relu", slope)`, `("clamped_relu", max)`, `("elu", alpha)`,
  `("hardsigmoid", alpha, beta)` or `("prelu", slopes)`.
- `residual`: an array like `x`, added before the activation.
- `channel_axis`: the axis of the channels, such as -1 for NHWC.
- `out`: the array to write, which may be `x` or some columns of a wider matrix.
- `saved`: a `Saved` to fill, for `backward`.

Layer and RMS norm compute `act(((weight + weight_offset) * xh + bias) * (1 + scale) + shift +
residual)`, where `scale` and `shift` broadcast against `x`. With `axis` they normalise over that
one axis, whose size is then `normalized_shape`.
"""

import secrets
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from normkit import _native
from normkit._call import (
    DEFAULT_DECAY,
    PRELU,
    SUMMARY,
    Fused,
    bad_type,
    bad_value,
    leaky_activation,
    named_activation,
    slot_size,
)
from normkit._native import INPUTS, Spec, set_num_threads

__all__ = [
    "Gradients",
    "Saved",
    "Summary",
    "add_layer_norm",
    "add_rms_norm",
    "backward",
    "batch_norm",
    "data_norm",
    "fold",
    "fold_into_weights",
    "folded_batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "set_num_threads",
    "sparse_batch_norm",
]

Array = NDArray[Any]
Activation = str | tuple[Any, ...] | None

_SETTING_COUNTS = {"leaky_relu": 1, "clamped_relu": 1, "elu": 1, "hardsigmoid": 2, "prelu": 1}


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


class Summary(NamedTuple):
    """DataNorm's three float64 sums for each column."""

    batch_size: Array
    batch_sum: Array
    batch_square_sum: Array

    @classmethod
    def initial(cls, columns: int) -> "Summary":
        """Paddle's starting summary, whose means are 0 and whose scales are 1."""
        return cls(np.full(columns, 1e4), np.zeros(columns), np.full(columns, 1e4))

    @property
    def means(self) -> Array:
        """What DataNorm subtracts."""
        return np.asarray(self.batch_sum / self.batch_size)

    @property
    def scales(self) -> Array:
        """What DataNorm then multiplies by."""
        return np.asarray(np.sqrt(self.batch_size / self.batch_square_sum))

    def absorb(self, increment: ArrayLike, decay: float = DEFAULT_DECAY) -> None:
        """`summary = decay * summary + increment`, but for columns where that is not finite."""
        sums = np.asarray(increment, np.float64)
        if sums.shape != (3, len(self.batch_size)):
            raise bad_value("increment", f"the shape {[3, len(self.batch_size)]}", list(sums.shape))
        for name, part in zip(SUMMARY, self, strict=True):
            if not (isinstance(part, np.ndarray) and part.dtype.kind == "f" and part.itemsize == 8):
                raise bad_type(name, "an array of float64", getattr(part, "dtype", type(part)))
            if not part.flags.writeable:
                raise bad_value(name, "an array that can be written", "a read-only one")
        updated = [part.astype(np.float64).ravel() for part in self]
        _native.absorb(updated, list(np.array(sums)), decay)
        for part, values in zip(self, updated, strict=True):
            part[...] = values.reshape(part.shape)


def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    channel_axis: int = 1,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """BatchNorm. Training uses the batch's statistics and updates the running ones in place."""
    fused, slopes = _resolve(activation)
    spec = Spec(
        "batch",
        eps=eps,
        activation=fused,
        training=training,
        momentum=momentum,
        channel_axis=channel_axis,
    )
    state = _running(spec, running_mean, running_var)
    return _run(spec, (x, weight, bias, residual, slopes), saved, mask=mask, out=out, **state)[0]


def instance_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    channel_axis: int = 1,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """InstanceNorm: statistics for each sample and channel."""
    fused, slopes = _resolve(activation)
    spec = Spec(
        "instance",
        eps=eps,
        activation=fused,
        training=use_input_stats,
        momentum=momentum,
        channel_axis=channel_axis,
    )
    inputs, state = (x, weight, bias, residual, slopes), _running(spec, running_mean, running_var)
    return _run(spec, inputs, saved, mask=mask, offsets=offsets, out=out, **state)[0]


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    channel_axis: int = 1,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """GroupNorm: statistics for each sample and each of `num_groups` runs of channels."""
    fused, slopes = _resolve(activation)
    spec = Spec(
        "group", eps=eps, activation=fused, num_groups=num_groups, channel_axis=channel_axis
    )
    inputs = (x, weight, bias, residual, slopes, scale, shift)
    return _run(spec, inputs, saved, mask=mask, offsets=offsets, out=out)[0]


def layer_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
    weight_offset: float = 0.0,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """LayerNorm over the last axes, whose sizes are `normalized_shape`."""
    fused, slopes = _resolve(activation)
    spec = Spec(
        "layer",
        eps=eps,
        activation=fused,
        normalized_shape=normalized_shape,
        axis=axis,
        weight_offset=weight_offset,
    )
    inputs = (x, weight, bias, residual, slopes, scale, shift)
    return _run(spec, inputs, saved, out=out)[0]


def rms_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    *,
    axis: int | None = None,
    weight_offset: float = 0.0,
    eps_is_floor: bool = False,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """RMSNorm. The default `eps` is float64's machine epsilon for float64, else float32's."""
    fused, slopes = _resolve(activation)
    spec = Spec(
        "rms",
        eps=eps,
        activation=fused,
        normalized_shape=normalized_shape,
        axis=axis,
        weight_offset=weight_offset,
        eps_is_floor=eps_is_floor,
    )
    inputs = (x, weight, None, residual, slopes, scale, shift)
    return _run(spec, inputs, saved, out=out)[0]


def add_layer_norm(
    x: ArrayLike,
    branch: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    gate: ArrayLike | None = None,
    axis: int | None = None,
    weight_offset: float = 0.0,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    saved: Saved | None = None,
) -> tuple[Array, Array]:
    """`layer_norm` of `total = x + gate * branch`. Returns the output and the total."""
    fused, slopes = _resolve(activation)
    spec = Spec(
        "layer",
        eps=eps,
        activation=fused,
        normalized_shape=normalized_shape,
        axis=axis,
        weight_offset=weight_offset,
    )
    inputs = (x, weight, bias, residual, slopes, scale, shift, _required(branch), gate)
    return _run(spec, inputs, saved, out=out)


def add_rms_norm(
    x: ArrayLike,
    branch: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    *,
    gate: ArrayLike | None = None,
    axis: int | None = None,
    weight_offset: float = 0.0,
    eps_is_floor: bool = False,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    saved: Saved | None = None,
) -> tuple[Array, Array]:
    """`rms_norm` of `total = x + gate * branch`. Returns the output and the total."""
    fused, slopes = _resolve(activation)
    spec = Spec(
        "rms",
        eps=eps,
        activation=fused,
        normalized_shape=normalized_shape,
        axis=axis,
        weight_offset=weight_offset,
        eps_is_floor=eps_is_floor,
    )
    inputs = (x, weight, None, residual, slopes, scale, shift, _required(branch), gate)
    return _run(spec, inputs, saved, out=out)


def sparse_batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.99,
    eps: float = 1e-4,
    *,
    leakiness: float = 1.0,
    noise: float = 0.0,
    seed: int | None = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """SparseConvNet's BatchNorm over `[sites, planes]`. Its `momentum` weights the old value.

    `noise` perturbs each plane in training, by draws that `seed` decides; the default is fresh.
    """
    draws = (noise, secrets.randbits(64) if seed is None else seed) if noise and training else None
    fused = leaky_activation(leakiness)
    spec = Spec(
        "sparse", eps=eps, activation=fused, training=training, momentum=momentum, noise=draws
    )
    state = _running(spec, running_mean, running_var)
    return _run(spec, (x, weight, bias, residual), saved, out=out, **state)[0]


def data_norm(
    x: ArrayLike,
    batch_size: Array,
    batch_sum: Array,
    batch_square_sum: Array,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    decay: float = DEFAULT_DECAY,
    eps: float = 1e-4,
    *,
    slot_dim: int | None = None,
    per_step: bool = False,
    increment: Array | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    channel_axis: int = 1,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """Paddle's DataNorm, by a float64 summary of earlier batches, which training then updates.

    With `increment`, a float64 `[3, channels]` array, the batch's increment goes there instead.
    """
    fused, slopes = _resolve(activation)
    spec = Spec(
        "data",
        eps=eps,
        activation=fused,
        training=training,
        momentum=decay,
        slot_dim=slot_size(slot_dim),
        per_step=per_step,
        channel_axis=channel_axis,
    )
    inputs = (x, weight, bias, residual, slopes)
    summary = dict(zip(SUMMARY, (batch_size, batch_sum, batch_square_sum), strict=True))
    return _run(spec, inputs, saved, increment=increment, out=out, **summary)[0]


def folded_batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    channel_axis: int = 1,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """`act(scale * x + offset + residual)`, with a scale and an offset for each channel."""
    fused, slopes = _resolve(activation)
    spec = Spec("folded", activation=fused, channel_axis=channel_axis)
    return _run(spec, (x, scale, offset, residual, slopes), saved, mask=mask, out=out)[0]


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
    dy, dtotal = _array("dy", dy), _array("dtotal", dtotal)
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


def fold(
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """A trained BatchNorm's `scale` and `offset`, in float32 unless an argument is float64."""
    given = {"running_mean": running_mean, "running_var": running_var, "weight": weight}
    layer = [_copy(name, values) for name, values in {**given, "bias": bias}.items()]
    double = any(values is not None and values.itemsize == 8 for values in layer)
    scale, offset = np.empty((2, np.size(layer[0])), np.float64 if double else np.float32)
    _native.fold(layer, eps, (scale, offset))
    return scale, offset


def fold_into_weights(
    scale: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    layout: Literal["output_first", "output_last", "transposed"] = "output_first",
    groups: int = 1,
) -> tuple[Array, Array]:
    """A new weight and bias for a layer, with the scale and offset that follow it folded in.

    `layout` is `"output_first"` for `[out, ...]` (linear, OIHW), `"output_last"` for `[..., out]`
    (HWIO), or `"transposed"` for a transposed convolution's `[in, out / groups, ...]`.
    """
    pair = _copy("scale", scale), _copy("offset", offset)
    weight = _copy("weight", weight)
    bias = np.zeros(np.size(pair[0]), weight.dtype) if bias is None else _copy("bias", bias)
    _native.fold_into_weights(pair, (weight, bias), layout, groups)
    return weight, bias


def _resolve(activation: Activation) -> tuple[Fused | None, Any]:
    """The activation, and PReLU's slopes."""
    if activation is None:
        return None, None
    if isinstance(activation, str):
        return named_activation(activation), None
    parts: Any = activation if isinstance(activation, tuple | list) and activation else [None]
    name, *settings = parts
    if not isinstance(name, str) or _SETTING_COUNTS.get(name) != len(settings):
        expected = f"a name, or a tuple of one of {', '.join(_SETTING_COUNTS)} and its settings"
        raise bad_value("activation", expected, repr(activation))
    if name == "prelu":
        return PRELU, settings[0]
    return (name, float(settings[0]), float(settings[-1])), None


def _array(name: str, values: Any) -> Any:
    """Sequences become arrays; of float64, unless they are the mask or the offsets."""
    if values is None or type(values) is np.ndarray:
        return values
    if isinstance(values, np.ma.MaskedArray):
        raise bad_type(name, "a plain array, with any mask passed as `mask`", "a masked array")
    if hasattr(values, "dtype") or name in ("mask", "offsets"):
        return np.asarray(values)
    return np.asarray(values, np.float64)


def _copy(name: str, values: Any) -> Any:
    """A dense copy, in this machine's byte order."""
    array = _array(name, values)
    return None if array is None else array.astype(array.dtype.newbyteorder("="), order="C")


def _required(branch: ArrayLike | None) -> ArrayLike:
    if branch is None:
        raise bad_type("branch", "an array like x", None)
    return branch


def _running(spec: Spec, mean: Any, var: Any) -> dict[str, Any]:
    """Training writes to the running statistics, so only evaluation takes any sequence."""
    if not spec.training:
        mean, var = _array("running_mean", mean), _array("running_var", var)
    return {"running_mean": mean, "running_var": var}


def _run(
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
            inputs = tuple(map(_array, INPUTS, inputs))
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


def _expanded(spec: Spec, name: str, values: Array, x: Array) -> Array:
    """A scale, shift or gate that broadcasts in a way of its own, in one that the engine walks."""
    if spec.kind != "group":
        return np.broadcast_to(values, x.shape).astype(x.dtype)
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
