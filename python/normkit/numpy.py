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
    Call,
    Fields,
    Fused,
    bad_type,
    bad_value,
    leaky_activation,
    named_activation,
    slot_size,
)
from normkit._native import set_num_threads

__all__ = [
    "Gradients",
    "Saved",
    "Summary",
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


class Gradients(NamedTuple):
    """What `backward` returns. A gradient is `None` if its input was absent or not wanted."""

    dx: Array | None
    dweight: Array | None
    dbias: Array | None
    dresidual: Array | None
    dslopes: Array | None


class Saved:
    """What a forward call leaves for `backward`.

    It refers to `x` and the parameters without copying them, so leave those unchanged until then.
    """

    __slots__ = ("_arrays", "_present", "_record")

    def __init__(self) -> None:
        self._record: _native.Record | None = None
        self._arrays: tuple[Array | None, ...] = ()
        self._present: tuple[bool, ...] = ()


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
        _native.absorb(self, sums, decay)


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
    settings = (None, training, momentum, running_mean, running_var, None, channel_axis, out)
    call = Call(x, weight, bias, residual, slopes, mask, None, "batch", eps, fused, *settings)
    return _run(call, saved)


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
    settings = (None, use_input_stats, momentum, running_mean, running_var, None, channel_axis, out)
    call = Call(x, weight, bias, residual, slopes, mask, offsets, "instance", eps, fused, *settings)
    return _run(call, saved)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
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
    """GroupNorm: statistics for each sample and each of `num_groups` runs of channels."""
    fused, slopes = _resolve(activation)
    arrays = (x, weight, bias, residual, slopes, mask, offsets)
    call = Call(*arrays, "group", eps, fused, num_groups, channel_axis=channel_axis, out=out)
    return _run(call, saved)


def layer_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """LayerNorm over the last axes, whose sizes are `normalized_shape`."""
    fused, slopes = _resolve(activation)
    arrays = (x, weight, bias, residual, slopes, None, None)
    return _run(Call(*arrays, "layer", eps, fused, normalized_shape, out=out), saved)


def rms_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    saved: Saved | None = None,
) -> Array:
    """RMSNorm. The default `eps` is float64's machine epsilon for float64, else float32's."""
    fused, slopes = _resolve(activation)
    arrays = (x, weight, None, residual, slopes, None, None)
    return _run(Call(*arrays, "rms", eps, fused, normalized_shape, out=out), saved)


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
    arrays = (x, weight, bias, residual, None, None, None)
    settings = (leaky_activation(leakiness), None, training, momentum, running_mean, running_var)
    return _run(Call(*arrays, "sparse", eps, *settings, out=out, noise=draws), saved)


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
    arrays = (x, weight, bias, residual, slopes, None, None)
    settings = (slot_size(slot_dim), training, decay, None, None, None, channel_axis, out)
    summary = (batch_size, batch_sum, batch_square_sum)
    fields: Fields = (*arrays, "data", eps, fused, *settings, summary, increment, per_step)
    return _run(Call(*fields), saved)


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
    arrays = (x, scale, offset, residual, slopes, mask, None)
    return _run(Call(*arrays, "folded", 0.0, fused, channel_axis=channel_axis, out=out), saved)


def backward(
    saved: Saved, dy: ArrayLike, *, wanted: Collection[str] | None = None, out: Array | None = None
) -> Gradients:
    """The gradients of the call that filled `saved`, given `dy`, that of its output.

    `wanted` names the fields of `Gradients` to compute, by default all. `dx` goes to `out`.
    """
    if not isinstance(saved, Saved) or saved._record is None:
        raise bad_value("saved", "a Saved that a forward call has filled", "none")
    flags = saved._present
    if wanted is not None:
        names = {wanted} if isinstance(wanted, str) else set(wanted)
        if not names <= set(Gradients._fields):
            raise bad_value("wanted", f"some of {', '.join(Gradients._fields)}", wanted)
        flags = tuple(f and name in names for f, name in zip(flags, Gradients._fields, strict=True))
    if out is not None and not flags[0]:
        raise bad_value("wanted", "dx, which `out` is for", wanted)
    dy = dy if type(dy) is np.ndarray else _array("dy", dy)
    return Gradients(*_native.numpy_backward(saved._record, saved._arrays, dy, flags, out))


def fold(
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """A trained BatchNorm's `scale` and `offset`, in float32 unless an argument is float64."""
    given = {"running_mean": running_mean, "running_var": running_var, "weight": weight}
    layer = [_array(name, values) for name, values in {**given, "bias": bias}.items()]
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
    pair = _array("scale", scale), _array("offset", offset)
    weight = _array("weight", weight).copy()
    bias = np.zeros(np.size(pair[0]), weight.dtype) if bias is None else _array("bias", bias).copy()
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
    if isinstance(values, np.ma.MaskedArray):
        raise bad_type(name, "a plain array, with any mask passed as `mask`", "a masked array")
    if values is None or hasattr(values, "dtype") or name in ("mask", "offsets"):
        return None if values is None else np.asarray(values)
    return np.asarray(values, np.float64)


def _run(call: Call, saved: Saved | None) -> Array:
    for values in call[:7]:
        if values is not None and type(values) is not np.ndarray:
            arrays = map(_array, call._fields[:7], call)
            call = Call._make((*arrays, *call[7:]))
            break
    if not call.training and not type(call.running_mean) is type(call.running_var) is np.ndarray:
        mean, var = (
            _array("running_mean", call.running_mean),
            _array("running_var", call.running_var),
        )
        call = call._replace(running_mean=mean, running_var=var)
    if saved is None:
        return _native.numpy_forward(call, False)[0]
    if not isinstance(saved, Saved):
        raise bad_type("saved", "a Saved", type(saved).__name__)

    inputs = call[:5]
    if call.out is not None:
        # The backward pass needs the values that `out` is about to replace.
        inputs = tuple(v.copy() if np.may_share_memory(v, call.out) else v for v in inputs)
    y, record = _native.numpy_forward(call, True)
    assert record is not None
    x, weight, bias, residual, slopes = inputs
    saved._record = record
    saved._arrays = x, weight, bias, residual if record.needs_residual else None, slopes
    saved._present = tuple([values is not None for values in inputs])
    return y
