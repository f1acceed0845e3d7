"""The norms as functions: `y = act(weight * xh + bias + residual)`.

Those with a namesake in `torch.nn.functional` take its arguments, and then these keywords:

- `activation`: PyTorch's module for it, such as `nn.LeakyReLU(0.1)`, or its function's name.
- `residual`: a tensor of the input's shape, added before the activation.
- `mask`: booleans of the input's shape with size 1 on the channel axis. Positions marked false
  enter no statistic, and their output and gradients are 0.
- `offsets`: for samples packed as `[rows, channels]`, where each starts, and then the row count.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._call import DEFAULT_DECAY, Call, leaky_activation, slot_size
from normkit.torch._activation import Activation, resolve
from normkit.torch._checks import check_magnitude, check_tensor, check_vector
from normkit.torch._dispatch import run, run_data, run_sparse

__all__ = [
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
    tensors = (input, weight, bias, residual, slopes, mask, None)
    state = (training, momentum, running_mean, running_var, num_batches_tracked)
    return run((*tensors, "batch", eps, fused, None, *state))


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
    tensors = (input, weight, bias, residual, slopes, mask, offsets)
    state = (use_input_stats, momentum, running_mean, running_var)
    return run((*tensors, "instance", eps, fused, None, *state))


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
) -> Tensor:
    """GroupNorm: statistics for each sample and each of `num_groups` runs of channels."""
    if offsets is not None:
        offsets = _offsets(offsets, input)
    elif isinstance(input, Tensor) and input.numel() == num_groups and input.dim() > 1:
        _refuse_single_values(input, input.shape[1], "value per channel")
    fused, slopes = resolve(activation)
    return run(
        (input, weight, bias, residual, slopes, mask, offsets, "group", eps, fused, num_groups)
    )


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """LayerNorm over the last axes, whose sizes are `normalized_shape`."""
    fused, slopes = resolve(activation)
    return run(
        (input, weight, bias, residual, slopes, None, None, "layer", eps, fused, normalized_shape)
    )


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """RMSNorm. The default `eps` is float64's machine epsilon for float64, else float32's."""
    fused, slopes = resolve(activation)
    return run(
        (input, weight, None, residual, slopes, None, None, "rms", eps, fused, normalized_shape)
    )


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
    tensors = (input, weight, bias, residual, None, None, None)
    settings = (leaky_activation(leakiness), None, training, momentum, running_mean, running_var)
    if not noise and out is None:
        return run((*tensors, "sparse", eps, *settings))
    return run_sparse(Call(*tensors, "sparse", eps, *settings, None, 1, out), noise)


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
    tensors = (input, weight, bias, residual, slopes, None, None)
    settings = (eps, fused, slot_size(slot_dim), training, decay)
    summary = (batch_size, batch_sum, batch_square_sum)
    return run_data(
        Call(*tensors, "data", *settings, summary=summary, per_step=per_step), sync_stats
    )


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
    return run((input, scale, offset, residual, slopes, mask, None, "folded", 0.0, fused))


def scale_and_offset(
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """A trained BatchNorm as the pair for `folded_batch_norm`, in float32 or float64."""
    check_magnitude("eps", eps)
    check_tensor("running_mean", running_mean, running_mean)
    check_tensor("running_var", running_var, running_mean)
    for name, values in (("running_var", running_var), ("weight", weight), ("bias", bias)):
        check_vector(name, values, running_mean, running_mean.numel())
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
