"""The norms."""

import secrets
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from normkit._call import DEFAULT_DECAY, SUMMARY, bad_type, leaky_activation, slot_size
from normkit._native import Spec
from normkit.numpy._arguments import Activation, Array, as_array, resolve
from normkit.numpy._passes import Saved, run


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
    fused, slopes = resolve(activation)
    spec = Spec(
        "batch",
        eps=eps,
        activation=fused,
        training=training,
        momentum=momentum,
        channel_axis=channel_axis,
    )
    state = _running(spec, running_mean, running_var)
    return run(spec, (x, weight, bias, residual, slopes), saved, mask=mask, out=out, **state)[0]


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
    fused, slopes = resolve(activation)
    spec = Spec(
        "instance",
        eps=eps,
        activation=fused,
        training=use_input_stats,
        momentum=momentum,
        channel_axis=channel_axis,
    )
    inputs, state = (x, weight, bias, residual, slopes), _running(spec, running_mean, running_var)
    return run(spec, inputs, saved, mask=mask, offsets=offsets, out=out, **state)[0]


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
    fused, slopes = resolve(activation)
    spec = Spec(
        "group", eps=eps, activation=fused, num_groups=num_groups, channel_axis=channel_axis
    )
    inputs = (x, weight, bias, residual, slopes, scale, shift)
    return run(spec, inputs, saved, mask=mask, offsets=offsets, out=out)[0]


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
    fused, slopes = resolve(activation)
    spec = Spec(
        "layer",
        eps=eps,
        activation=fused,
        normalized_shape=normalized_shape,
        axis=axis,
        weight_offset=weight_offset,
    )
    inputs = (x, weight, bias, residual, slopes, scale, shift)
    return run(spec, inputs, saved, out=out)[0]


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
    fused, slopes = resolve(activation)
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
    return run(spec, inputs, saved, out=out)[0]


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
    fused, slopes = resolve(activation)
    spec = Spec(
        "layer",
        eps=eps,
        activation=fused,
        normalized_shape=normalized_shape,
        axis=axis,
        weight_offset=weight_offset,
    )
    inputs = (x, weight, bias, residual, slopes, scale, shift, _required(branch), gate)
    return run(spec, inputs, saved, out=out)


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
    fused, slopes = resolve(activation)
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
    return run(spec, inputs, saved, out=out)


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
    return run(spec, (x, weight, bias, residual), saved, out=out, **state)[0]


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
    fused, slopes = resolve(activation)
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
    return run(spec, inputs, saved, increment=increment, out=out, **summary)[0]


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
    fused, slopes = resolve(activation)
    spec = Spec("folded", activation=fused, channel_axis=channel_axis)
    return run(spec, (x, scale, offset, residual, slopes), saved, mask=mask, out=out)[0]


def _required(branch: ArrayLike | None) -> ArrayLike:
    if branch is None:
        raise bad_type("branch", "an array like x", None)
    return branch


def _running(spec: Spec, mean: Any, var: Any) -> dict[str, Any]:
    """Training writes to the running statistics, so only evaluation takes any sequence."""
    if not spec.training:
        mean, var = as_array("running_mean", mean), as_array("running_var", var)
    return {"running_mean": mean, "running_var": var}
