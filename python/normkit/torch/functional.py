"""The norms as functions: `y = act(weight * xh + bias + residual)`.

Those with a namesake in `torch.nn.functional` take its arguments, and then these keywords:

- `activation`: PyTorch's module for it, such as `nn.LeakyReLU(0.1)`, or its function's name.
- `residual`: a tensor of the input's shape, added before the activation.
- `mask`: booleans of the input's shape with size 1 on the channel axis. Positions marked false
  enter no statistic, and their output and gradients are 0.
- `offsets`: for samples packed as `[rows, channels]`, where each starts, and then the row count.
- `scale`, `shift`: tensors that broadcast against the input. The norm's result `z` becomes
  `z * (1 + scale) + shift`, before the residual.
- `axis`: the one axis to normalise over, in place of the last ones.
- `weight_offset`: a number that is added to the weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._call import DEFAULT_DECAY, bad_type, leaky_activation, slot_size
from normkit.torch._activation import Activation, resolve
from normkit.torch._checks import check, check_magnitude
from normkit.torch._description import describe
from normkit.torch._dispatch import run, run_data, run_sparse

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "data_norm",
    "folded_batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "scale_and_offset",
    "sparse_batch_norm",
]

Offsets = Tensor | Sequence[int] | None
Shape = int | Sequence[int]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """BatchNorm. Training uses the batch's statistics and updates the running ones in place.

    It also counts the batch in `num_batches_tracked`; with that, a `momentum` of `None` keeps the
    plain average of all batches.
    """
    if training and isinstance(input, Tensor) and input.dim() > 1:
        _refuse_single_values(input, input.shape[1], "value per channel")
    fused, slopes = resolve(activation)
    inputs: tuple[Any, ...] = (input, weight, bias, residual, slopes)
    if mask is not None:
        inputs += (None, None, None, None, mask)
    state = {"running_mean": running_mean, "running_var": running_var}
    if num_batches_tracked is not None:
        state["num_batches_tracked"] = num_batches_tracked
    y: Tensor = run(("batch", eps, fused, None, training, momentum), inputs, state)
    return y


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    offsets: Offsets = None,
) -> Tensor:
    """InstanceNorm: statistics for each sample and channel."""
    if offsets is not None:
        offsets = _offsets(offsets, input)
    elif use_input_stats and isinstance(input, Tensor) and input.dim() > 1:
        _refuse_single_values(input, input.shape[0] * input.shape[1], "spatial element")
    fused, slopes = resolve(activation)
    inputs: tuple[Any, ...] = (input, weight, bias, residual, slopes)
    if mask is not None or offsets is not None:
        inputs += (None, None, None, None, mask, offsets)
    state = {"running_mean": running_mean, "running_var": running_var}
    y: Tensor = run(("instance", eps, fused, None, use_input_stats, momentum), inputs, state)
    return y


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    offsets: Offsets = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """GroupNorm: statistics for each sample and each of `num_groups` runs of channels."""
    if offsets is not None:
        offsets = _offsets(offsets, input)
    elif isinstance(input, Tensor) and input.numel() == num_groups and input.dim() > 1:
        _refuse_single_values(input, input.shape[1], "value per channel")
    fused, slopes = resolve(activation)
    inputs: tuple[Any, ...] = (input, weight, bias, residual, slopes)
    if not (scale is None and shift is None and mask is None and offsets is None):
        inputs += (scale, shift, None, None, mask, offsets)
    y: Tensor = run(("group", eps, fused, num_groups), inputs)
    return y


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    axis: int | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """LayerNorm over the last axes, whose sizes are `normalized_shape`, or over one `axis`."""
    fused, slopes = resolve(activation)
    size = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    settings = ("layer", eps, fused, size, True, None, axis, weight_offset)
    inputs: tuple[Any, ...] = (input, weight, bias, residual, slopes)
    y: Tensor = run(
        settings, inputs if scale is None and shift is None else (*inputs, scale, shift)
    )
    return y


def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    axis: int | None = None,
    weight_offset: float = 0.0,
    eps_is_floor: bool = False,
) -> Tensor:
    """RMSNorm. The default `eps` is float64's machine epsilon for float64, else float32's.

    With `eps_is_floor` it divides by `max(rms, eps)`, as `torch.nn.functional.normalize` does.
    """
    fused, slopes = resolve(activation)
    size = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    settings = ("rms", eps, fused, size, True, None, axis, weight_offset, eps_is_floor)
    inputs: tuple[Any, ...] = (input, weight, None, residual, slopes)
    y: Tensor = run(
        settings, inputs if scale is None and shift is None else (*inputs, scale, shift)
    )
    return y


def add_layer_norm(
    x: Tensor,
    branch: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    gate: Tensor | None = None,
    activation: Activation = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    axis: int | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(total, ...), total)`, where `total = x + gate * branch`."""
    fused, slopes = resolve(activation)
    size = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    settings = ("layer", eps, fused, size, True, None, axis, weight_offset)
    return _add(settings, (x, weight, bias, residual, slopes, scale, shift, branch, gate))


def add_rms_norm(
    x: Tensor,
    branch: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate: Tensor | None = None,
    activation: Activation = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    axis: int | None = None,
    weight_offset: float = 0.0,
    eps_is_floor: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(total, ...), total)`, where `total = x + gate * branch`."""
    fused, slopes = resolve(activation)
    size = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    settings = ("rms", eps, fused, size, True, None, axis, weight_offset, eps_is_floor)
    return _add(settings, (x, weight, None, residual, slopes, scale, shift, branch, gate))


def _add(settings: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    if inputs[7] is None:
        raise bad_type("branch", "a tensor", None)
    both: tuple[Tensor, Tensor] = run(settings, inputs)
    return both


def sparse_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.99,
    eps: float = 1e-4,
    *,
    leakiness: float = 1.0,
    noise: float = 0.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """SparseConvNet's BatchNorm over `[sites, planes]`. Its `momentum` weights the old value.

    `leakiness` runs from ReLU at 0 to no activation at 1. `noise` perturbs each plane in training,
    by draws from PyTorch's generator. `out` may be some columns of a wider matrix, through which
    gradients then flow.
    """
    check_magnitude("noise", noise)
    settings = ("sparse", eps, leaky_activation(leakiness), None, training, momentum)
    inputs = (input, weight, bias, residual, None)
    state = {"running_mean": running_mean, "running_var": running_var}
    if not noise and out is None:
        y: Tensor = run(settings, inputs, state)
    else:
        y = run_sparse(describe(settings, inputs, {**state, "out": out}), noise)
    return y


def data_norm(
    input: Tensor,
    batch_size: Tensor,
    batch_sum: Tensor,
    batch_square_sum: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    decay: float = DEFAULT_DECAY,
    eps: float = 1e-4,
    *,
    slot_dim: int | None = None,
    per_step: bool = False,
    sync_stats: bool = False,
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Paddle's DataNorm, by a float64 summary of earlier batches, which training then updates.

    See `normkit.torch.DataNorm` for the settings.
    """
    fused, slopes = resolve(activation)
    settings = ("data", eps, fused, slot_size(slot_dim), training, decay, None, 0, False, per_step)
    summary = (batch_size, batch_sum, batch_square_sum)
    y: Tensor = run_data(settings, (input, weight, bias, residual, slopes), summary, sync_stats)
    return y


def folded_batch_norm(
    input: Tensor,
    scale: Tensor,
    offset: Tensor,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`act(scale * input + offset + residual)`, with a scale and an offset for each channel."""
    fused, slopes = resolve(activation)
    inputs: tuple[Any, ...] = (input, scale, offset, residual, slopes)
    if mask is not None:
        inputs += (None, None, None, None, mask)
    y: Tensor = run(("folded", None, fused), inputs)
    return y


def scale_and_offset(
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """A trained BatchNorm as the pair for `folded_batch_norm`, in float32 or float64."""
    if not isinstance(running_mean, Tensor):
        raise bad_type("running_mean", "a tensor", type(running_mean).__name__)
    state = {"running_mean": running_mean, "running_var": running_var}
    sample = running_mean.reshape(1, -1)
    check(describe(("batch", eps, None, None, False), (sample, weight, bias), state))
    variance = running_var.to(torch.promote_types(running_var.dtype, torch.float32))
    scale = torch.rsqrt(variance.flatten() + eps) * (1 if weight is None else weight.flatten())
    return scale, (0 if bias is None else bias.flatten()) - running_mean.flatten() * scale


def _refuse_single_values(input: Tensor, statistics: int, what: str) -> None:
    """PyTorch's error for one value a statistic, which here would only give zeros."""
    if input.numel() == statistics != 0:
        raise ValueError(
            f"Expected more than 1 {what} when training, got input size {input.size()}"
        )


def _offsets(offsets: Any, input: Tensor) -> Any:
    if isinstance(input, Tensor) and not isinstance(offsets, Tensor):
        return torch.tensor(offsets, device=input.device)
    return offsets
