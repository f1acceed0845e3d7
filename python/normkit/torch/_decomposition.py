"""Every norm in PyTorch's own operators, for the calls that the engine cannot serve.

It reads no value on the host and branches on no size, so it can be traced, and it can be
differentiated any number of times.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit.torch._checks import check
from normkit.torch._description import DIFFERENTIABLE, Call
from normkit.torch._exchange import WhitenAcross
from normkit.torch._private import autocasts, has_duals, is_transformed

_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda z, _: F.relu(z),
    "leaky_relu": lambda z, slope: F.leaky_relu(z, slope),
    "clamped_relu": lambda z, limit: F.hardtanh(z, 0.0, limit),
    "elu": lambda z, alpha: F.elu(z, alpha),
    "sigmoid": lambda z, _: torch.sigmoid(z),
    "tanh": lambda z, _: torch.tanh(z),
    # The slope of `F.hardsigmoid` is rounded to float32.
    "hardsigmoid": lambda z, _: F.hardtanh(z, -3.0, 3.0) / 6 + 0.5,
    "hardswish": lambda z, _: F.hardswish(z),
    "silu": lambda z, _: F.silu(z),
    "gelu": lambda z, _: F.gelu(z),
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
}

# The kinds whose namesakes autocast runs in float32, by device type. On the CPU there are none.
_AUTOCAST_TO_SINGLE = {
    device: tuple(kind for kind in ("group", "layer", "rms") if autocasts(f"{kind}_norm", device))
    for device in ("cuda", "mps", "xpu")
}


def decompose(call: Call) -> Any:
    """Returns y, or `(y, total)` after an add."""
    check(call)
    x, settings = call.x if call.branch is None else add_branch(call), call.settings
    wide = torch.promote_types(x.dtype, torch.float32)
    live = _live_positions(call, wide)
    values = _keep(live, x.to(wide))

    weight, bias = (None if p is None else p.to(wide) for p in (call.weight, call.bias))
    if settings.weight_offset:
        ones = torch.ones(settings.size, dtype=wide, device=x.device)
        weight = (ones if weight is None else weight) + settings.weight_offset
    if settings.kind == "layer" and x.is_nested:
        # `nn.TransformerEncoder` makes these, and they have neither reductions nor broadcasting.
        ones = torch.ones(settings.size, dtype=wide, device=x.device)
        gamma, beta = ones if weight is None else weight, ones * 0 if bias is None else bias
        z = F.layer_norm(values, ones.shape, gamma, beta, settings.eps or 0.0)
        weight = bias = None
    elif settings.kind in ("layer", "rms"):
        z = _whiten_rows(call, values)
        after = [1] * (-1 - call.normalized_axes()[-1])
        if after:
            weight, bias = (None if p is None else p.reshape(-1, *after) for p in (weight, bias))
    else:
        z = _whiten_channels(call, values, live)
        weight, bias = (None if p is None else _by_channel(p, x) for p in (weight, bias))
    if weight is not None:
        z = z * weight
    if bias is not None:
        z = z + bias
    y = finish(call, z, live)
    if call.branch is None:
        return y.to(x.dtype)
    return y.to(wide if autocast_widens(settings.kind, x.device.type) else x.dtype), x


def add_branch(call: Call) -> Tensor:
    """The total, rounded once to the stored type."""
    x: Tensor = call.x
    if call.gate is None:
        return x.add(call.branch)
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.addcmul(x.to(wide), call.gate.to(wide), call.branch.to(wide)).to(x.dtype)


def finish(call: Call, z: Tensor, live: Tensor | None = None) -> Tensor:
    """What follows the weight and the bias."""
    if call.scale is not None:
        z = z * (1 + _keep(live, call.scale.to(z.dtype)))
    for added in (call.shift, call.residual):
        if added is not None:
            z = z + _keep(live, added.to(z.dtype))
    if call.slopes is not None:
        z = prelu(z, call.slopes)
    elif call.settings.activation is not None:
        z = _ACTIVATIONS[call.settings.activation[0]](z, call.settings.activation[1])
    return _keep(live, z)


def autocast_widens(kind: str, device: str) -> bool:
    """Whether autocast is on, and would run this norm's namesake in float32."""
    return kind in _AUTOCAST_TO_SINGLE.get(device, ()) and torch.is_autocast_enabled(device)


def prelu(z: Tensor, slopes: Tensor) -> Tensor:
    """PReLU along axis 1, in the type of `z` under autocast too."""
    return torch.where(z > 0, z, z * _by_channel(slopes, z)).to(z.dtype)


def absorb(summary: Sequence[Tensor], increment: Tensor, decay: float) -> None:
    """`summary = decay * summary + increment`, but for the columns where that is unusable."""
    old = torch.stack([part.detach().flatten() for part in summary])
    new = decay * old + increment
    usable = new.isfinite().all(0) & (new[0] > 0) & (new[2] > 0)
    for part, values in zip(summary, torch.where(usable, new, old), strict=True):
        _overwrite(part, values)


def _overwrite(state: Tensor, values: Tensor) -> None:
    (state.detach() if state.requires_grad else state).copy_(values.reshape(state.shape))


def _keep(live: Tensor | None, values: Tensor) -> Tensor:
    return values if live is None else torch.where(live, values, 0.0)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(vector.numel(), *[1] * (x.dim() - 2))


def _live_positions(call: Call, wide: torch.dtype) -> Tensor | None:
    if call.settings.kind == "data" and call.settings.size is not None:
        dead: Tensor = call.x[:, :: call.settings.size].to(wide).abs() < 1e-7
        return ~dead.repeat_interleave(call.settings.size, 1)
    mask: Tensor | None = call.mask
    return mask


def _inverse_deviation(variance: Tensor, eps: float | None) -> Tensor:
    # An overflowed sum must not pass for a huge variance, which would give a finite output.
    variance = torch.where(variance == math.inf, math.nan, variance)
    return torch.rsqrt(variance + (torch.finfo(variance.dtype).eps if eps is None else eps))


def _divide_by_deviation(
    x: Tensor,
    variance: Tensor,
    eps: float | None,
    mean: Callable[[Tensor], Tensor],
    spread: Callable[[Tensor], Tensor] = lambda statistic: statistic,
) -> Tensor:
    """`x / sqrt(variance + eps)`, where the variance is `mean(x^2)`, or 1 if x is empty."""
    if not (x.requires_grad or has_duals() or is_transformed()):
        return x * spread(_inverse_deviation(variance, eps))
    # The derivative of the scale is its cube, which leaves float32 long before the values do. So
    # derivatives go through the mean square of the scaled values, in a factor whose value is 1.
    x = x * spread(_inverse_deviation(variance.detach(), eps))
    squares = mean(x.square())
    return x * spread(torch.rsqrt(1 + (squares - squares.detach())))


def _whiten_rows(call: Call, x: Tensor) -> Tensor:
    axes, eps = call.normalized_axes(), call.settings.eps

    def mean(values: Tensor) -> Tensor:
        return values.mean(axes, keepdim=True)

    if call.settings.kind == "layer":
        # The second mean is what rounding took from the first.
        x = x - mean(x.detach())
        x = x - mean(x)
    variance = mean(x.square())
    if not call.settings.eps_is_floor:
        return _divide_by_deviation(x, variance, eps, mean)
    floor = (torch.finfo(x.dtype).eps if eps is None else eps) ** 2
    return _divide_by_deviation(
        x, variance.clamp(min=floor), 0.0, lambda squares: mean(squares) * (variance >= floor)
    )


class _Pooling:
    """Sums over the values that share a statistic, with a result for each sample and channel."""

    def __init__(self, call: Call, live: Tensor | None) -> None:
        x = call.x
        per_sample = call.settings.kind in ("group", "instance")
        self.axes = [*([] if per_sample else [0]), *range(2, x.dim())]
        self.groups = call.settings.size if call.settings.kind == "group" else None
        self.samples: Tensor | None = None
        if call.offsets is not None:
            self.sample_count = call.offsets.size(0) - 1
            rows = torch.arange(x.size(0), device=x.device, dtype=call.offsets.dtype)
            # Leaving out the last entry keeps the indices in bounds, whatever the offsets hold.
            self.samples = torch.bucketize(rows, call.offsets[1:-1].contiguous(), right=True)
        counted = x.new_ones((), dtype=torch.int64) if live is None else live.to(torch.int64)
        columns = x.size(1) if call.settings.kind == "data" and live is not None else 1
        self.count = self._over_positions(counted.expand(x.size(0), columns, *x.shape[2:]))
        if self.groups is not None:
            self.count = self.count * (x.size(1) // self.groups)

    def _over_positions(self, values: Tensor) -> Tensor:
        if self.samples is None:
            return values.sum(self.axes, keepdim=True) if self.axes else values
        # `index_add` sums in sequence, which float32 cannot do accurately. MPS has nothing wider.
        wide = values if values.is_mps else values.double()
        sums = wide.new_zeros(self.sample_count, values.size(1)).index_add(0, self.samples, wide)
        return sums.to(values.dtype)

    def mean(self, values: Tensor) -> Tensor:
        sums = self._over_positions(values)
        if self.groups is not None:
            grouped = sums.unflatten(1, (self.groups, sums.size(1) // self.groups))
            sums = grouped.sum(2, keepdim=True).expand_as(grouped).flatten(1, 2)
        return sums / self.count.clamp(min=1)

    def spread(self, statistic: Tensor) -> Tensor:
        """A statistic in a shape that broadcasts to the input's."""
        if self.samples is None:
            return statistic
        wide = statistic if statistic.is_mps else statistic.double()
        return wide.index_select(0, self.samples).to(statistic.dtype)


def _whiten_channels(call: Call, x: Tensor, live: Tensor | None) -> Tensor:
    if call.settings.kind == "folded":
        return x
    if call.settings.kind == "data":
        return _whiten_by_summary(call, x, live)
    if not call.settings.training:
        variance = call.running_var.to(torch.promote_types(call.running_var.dtype, x.dtype))
        return _whiten_by(x, call.running_mean, 1 / (variance + call.settings.eps).sqrt())

    pool = _Pooling(call, live)
    if call.exchange is not None:
        return _whiten_across(call, pool, x, live)
    x, pivot, shift, variance = _centre(pool, x, live)
    if call.running_mean is not None:
        _track(call, pool.count, (pivot + shift).detach(), variance.detach())
    variance = torch.where(pool.count > 0, variance, 1.0)
    return _divide_by_deviation(x, variance, call.settings.eps, pool.mean, pool.spread)


def _centre(pool: _Pooling, x: Tensor, live: Tensor | None) -> tuple[Tensor, ...]:
    """`x` less its mean, that mean as a high and a low part, and the variance."""
    pivot = pool.mean(x.detach())
    x = _keep(live, x - pool.spread(pivot))
    shift = pool.mean(x)
    x = _keep(live, x - pool.spread(shift))
    return x, pivot, shift, pool.mean(x.square())


def _whiten_across(call: Call, pool: _Pooling, x: Tensor, live: Tensor | None) -> Tensor:
    ours = _centre(pool, x.detach(), live)[1:]
    count, high, low, variance = call.exchange.merge(pool.count, *ours)
    if call.running_mean is not None:
        _track(call, count, high + low, variance)
    scale = _inverse_deviation(torch.where(count > 0, variance, 1.0).to(x.dtype), call.settings.eps)
    pivot = high.to(x.dtype)
    centred = _keep(live, x - pivot - (high - pivot + low).to(x.dtype))
    whitened: Tensor = WhitenAcross.apply(
        centred, scale, count, call.exchange, *call[1:DIFFERENTIABLE]
    )[0]
    return whitened


def _whiten_by(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    high = mean.to(x.dtype)
    centred = x - _by_channel(high, x)
    if mean.dtype == torch.float64 != x.dtype:
        centred = centred - _by_channel((mean - high).to(x.dtype), x)
    return centred * _by_channel(scale.to(x.dtype), x)


def _track(call: Call, count: Tensor, mean: Tensor, variance: Tensor) -> None:
    """Blends each channel's average over the samples into the running statistics."""
    count, mean, variance = count.flatten(1), mean.flatten(1), variance.flatten(1)
    if call.settings.momentum is None:
        new = 1 / (call.num_batches_tracked + 1).to(mean.dtype)
    else:
        new = (
            1 - call.settings.momentum if call.settings.kind == "sparse" else call.settings.momentum
        )
    finite = (mean.isfinite() & variance.isfinite()).all(0)
    is_counted = (count > 0).any()
    if call.settings.momentum is None:
        # A cumulative average has one counter for all channels.
        finite = finite.all()
        is_counted = is_counted & finite
    unbiased = variance * count / (count - 1).clamp(min=1)
    for running, batch, fewest in ((call.running_mean, mean, 1), (call.running_var, unbiased, 2)):
        counted = count >= fewest
        samples = counted.sum(0)
        old = running.detach().flatten().to(torch.promote_types(running.dtype, batch.dtype))
        blend = (1 - new) * old + new * torch.where(counted, batch, 0.0).sum(0) / samples
        # A narrow buffer saturates, since an infinity would never leave it again.
        largest = torch.finfo(running.dtype).max
        _overwrite(
            running, torch.where(finite & (samples > 0), blend.clamp(-largest, largest), old)
        )
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(is_counted)


def _whiten_by_summary(call: Call, x: Tensor, live: Tensor | None) -> Tensor:
    # Autograd must save a copy. A compiler drops a `clone`, and then reads the updated summary.
    size, total, squares = torch.stack([part.flatten() for part in call.summary])
    mean = total / size
    scale = torch.where((size > 0) & (squares > 0), size / squares, math.nan).sqrt()
    if call.increment is not None:
        call.increment.copy_(_increment(call, x.detach(), live, mean.detach()))
    elif call.settings.training:
        increment = _increment(call, x.detach(), live, mean.detach())
        absorb(call.summary, increment, call.settings.momentum or 0.0)
    return _whiten_by(x, mean, scale)


def _increment(call: Call, x: Tensor, live: Tensor | None, old_mean: Tensor) -> Tensor:
    pool, x, eps = _Pooling(call, live), x.double(), call.settings.eps or 0.0
    mean = pool.mean(x).flatten()
    spread = pool.mean(_keep(live, x - _by_channel(old_mean, x)).square()).flatten()
    count = pool.count.flatten().double().expand_as(mean)
    spread = spread + (eps if call.settings.size is None else count * eps)
    steps = (
        count.clamp(max=1) if call.settings.per_step or call.settings.size is not None else count
    )
    return torch.stack([steps, steps * mean, steps * spread])
