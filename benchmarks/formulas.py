"""Each case in PyTorch's own operators: the peers' code and, in f64, the reference."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from .cases import BATCH_NORMS, DATA_DECAY, DATA_EPS, EPS, LEAK, MOMENTUM
from .inputs import Inputs

Forward = Callable[[], Tensor | tuple[Tensor, Tensor]]
"""It returns `y` and, after an add, the total."""


def namesake(library: ModuleType, data: Inputs, x: Tensor, norm: str | None = None) -> partial:
    """A call of `torch.nn.functional`, or of a library with the same functions."""
    case, affine = data.case, (data.weight, data.bias)
    name = norm or ("batch" if case.norm in BATCH_NORMS else case.norm)
    arguments = {
        "batch": (data.mean, data.variance, *affine, case.training, MOMENTUM),
        "group": (case.groups or case.channels, *affine),
        "instance": (None, None, *affine, True, MOMENTUM),
        "layer": ((case.channels,), *affine),
        "rms": ((case.channels,), data.weight),
    }
    return partial(getattr(library, f"{name}_norm"), x, *arguments[name], EPS)


def _data_norm(data: Inputs) -> Tensor:
    x, slot_dim = data.x, data.case.slot_dim
    size, total, square_sum = data.summary
    working = torch.promote_types(x.dtype, torch.float32)
    mean, scale = (total / size).to(working), (size / square_sum).sqrt().to(working)
    centred = x - mean
    if slot_dim:
        live = x.detach()[:, ::slot_dim].abs() >= 1e-7
        centred = (centred.unflatten(1, (-1, slot_dim)) * live.unsqueeze(2)).flatten(1)
    if data.case.training:
        with torch.no_grad():
            sums, squares = centred.sum(0), (centred * centred).sum(0)
            if slot_dim:
                rows = live.sum(0).repeat_interleave(slot_dim)
                divisor, seen = rows.clamp(min=1), (rows > 0).to(working)
                increment = [
                    seen,
                    sums / divisor + seen * mean,
                    squares / divisor + rows * DATA_EPS,
                ]
            else:
                rows = torch.full_like(sums, len(x))
                increment = [rows, sums + rows * mean, squares + rows * DATA_EPS]
            data.summary.mul_(DATA_DECAY).add_(torch.stack(increment))
    return (centred * scale).to(x.dtype)


def _masked_norm(data: Inputs) -> Tensor:
    case, mask = data.case, data.mask
    if case.given_statistics:
        return namesake(functional, data, data.x)().masked_fill_(~mask, 0)
    # As [samples, groups, channels of a group, positions].
    groups = case.groups or case.channels
    x, mask = data.x.unflatten(1, (groups, -1)), mask.unsqueeze(1)
    axes = (2, 3) if case.groups else (0, 3)
    count = mask.sum(axes, keepdim=True) * x.shape[2]
    x = torch.where(mask, x, 0).to(data.weight.dtype)
    mean = x.sum(axes, keepdim=True) / count
    centred = (x - mean) * mask
    variance = (centred * centred).sum(axes, keepdim=True) / count
    if not case.groups:
        data.mean.lerp_(mean.detach().flatten(), MOMENTUM)
        data.variance.lerp_((variance.detach() * count / (count - 1)).flatten(), MOMENTUM)
    weight, bias = data.weight.view(groups, -1, 1), data.bias.view(groups, -1, 1)
    y = torch.addcmul(bias, centred, weight * (variance + EPS).rsqrt()) * mask
    return y.flatten(1, 2).to(data.x.dtype)


def _packed_norm(data: Inputs) -> Tensor:
    return torch.cat(
        [
            functional.batch_norm(sample, None, None, data.weight, data.bias, True, 0.0, EPS)
            for sample in data.x.split(data.lengths)
        ]
    )


def _block(data: Inputs) -> Tensor | tuple[Tensor, Tensor]:
    """The add and the modulation around a transformer's norm."""
    total = data.x
    if data.branch is not None:
        total = total + (data.branch if data.gate is None else data.gate * data.branch)
    y = namesake(functional, data, total)()
    if data.scale is not None:
        y = y * (1 + data.scale) + data.shift
    return y if data.branch is None else (y, total)


def _over_channels(data: Inputs) -> Tensor:
    """As torchvision's ConvNeXt and Wan's autoencoder write it."""
    if data.case.norm == "layer":
        return namesake(functional, data, data.x.movedim(1, -1))().movedim(-1, 1)
    weight = data.weight.view(-1, *[1] * (data.x.ndim - 2))
    return functional.normalize(data.x, dim=1) * data.case.channels**0.5 * weight


def _finished(data: Inputs, norm: Forward) -> Forward:
    """Adds the residual and activates, in place unless autograd would then have to copy."""
    name, residual = data.case.activation, data.residual
    if name is None and residual is None:
        return norm
    in_place = not data.case.training
    activate = {
        None: lambda z: z,
        "relu": torch.relu_,
        "tanh": torch.tanh_,
        "leaky_relu": lambda z: functional.leaky_relu_(z, LEAK),
        "relu6": lambda z: functional.relu6(z, in_place),
        "silu": lambda z: functional.silu(z, in_place),
    }[name]
    if residual is None:
        return lambda: activate(norm())
    return lambda: activate(norm().add_(residual))


def usual(data: Inputs) -> Forward:
    """The case as most people write it. Every choice is made here, outside the timed call."""
    if data.case.masked:
        return lambda: _masked_norm(data)
    if data.case.packed:
        return lambda: _packed_norm(data)
    if data.case.norm == "data":
        return lambda: _data_norm(data)
    if data.case.over_channels:
        return _finished(data, lambda: _over_channels(data))
    if data.case.is_extended:
        return lambda: _block(data)
    return _finished(data, namesake(functional, data, data.x))


def _unpadded_samples(data: Inputs) -> Tensor:
    longest = data.x.shape[2]
    samples = zip(data.x.split(1), data.lengths, strict=True)
    results = [namesake(functional, data, sample[..., :length])() for sample, length in samples]
    return torch.cat([functional.pad(y, (0, longest - y.shape[2])) for y in results])


def _valid_rows(data: Inputs) -> Tensor:
    rows = data.x.transpose(1, 2).flatten(0, 1)
    valid = data.mask.flatten().nonzero().squeeze(1)
    y = namesake(functional, data, rows.index_select(0, valid))()
    y = torch.zeros_like(rows).index_copy_(0, valid, y)
    return y.unflatten(0, (len(data.x), -1)).transpose(1, 2)


def _as_matrix(data: Inputs) -> Tensor:
    rows = data.x.transpose(1, 2)
    y = _finished(data, namesake(functional, data, rows.flatten(0, 1)))()
    return y.view(rows.shape).transpose(1, 2)


def rewritten(data: Inputs) -> Forward | None:
    """A second way to write the case, where one reaches a kernel that `usual` misses."""
    case = data.case
    if case.masked:
        return partial(_unpadded_samples if case.groups else _valid_rows, data)
    if case.norm == "instance" and not case.packed:
        return _finished(data, namesake(functional, data, data.x, "group"))
    if case.norm == "batch" and case.layout == "last" and data.x.ndim == 3 and not case.residual:
        return partial(_as_matrix, data)
    return None
