"""A float64 reference that shares no code with the package, and the bounds that results keep."""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch
from torch import nn

import normkit.numpy as nk
import normkit.torch.functional as NF

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
KINKS = (-3.0, 0.0, 3.0, 6.0)

# PyTorch's module for each activation, and how normkit.numpy spells it.
ACTIVATIONS = [
    (None, None),
    (nn.ReLU(), "relu"),
    (nn.LeakyReLU(0.2), ("leaky_relu", 0.2)),
    (nn.ReLU6(), "relu6"),
    (nn.ELU(0.7), ("elu", 0.7)),
    (nn.Sigmoid(), "sigmoid"),
    (nn.Tanh(), "tanh"),
    (nn.Hardsigmoid(), "hardsigmoid"),
    (nn.Hardswish(), "hardswish"),
    (nn.SiLU(), "silu"),
    (nn.GELU(), "gelu"),
    (nn.GELU("tanh"), "gelu_tanh"),
]


def to_numpy(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def to_torch(array):
    if array is not None and array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return None if array is None else torch.from_numpy(array)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def exactly(activation, z):
    """PyTorch rounds the hard sigmoid's slope to float32, whatever the type."""
    if isinstance(activation, nn.Hardsigmoid):
        return (z / 6 + 0.5).clamp(0, 1)
    return z if activation is None else activation(z)


def assert_within(found, expected, magnitude, what="y", data_type=None):
    """The bound is relative to `magnitude`, plus one unit in the last place for half types."""
    bound = (1e-12 if (data_type or found.dtype) == torch.float64 else 1e-5) * magnitude
    if found.dtype in (torch.float16, torch.bfloat16):
        limits = torch.finfo(found.dtype)
        bound = bound + limits.eps * expected.abs().clamp(min=limits.tiny)
    assert found.shape == expected.shape, what
    excess = (found.double() - expected).abs() - bound
    assert (excess <= 0).all(), f"{what} is past its bound by {excess.max()}"


@dataclass
class Case:
    """One call, which `check` makes through an interface and compares with the reference."""

    kind: str
    x: torch.Tensor
    size: int = 1  # Groups, or normalised axes.
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    activation: tuple = (None, None)
    ragged: dict = field(default_factory=dict)
    given: tuple | None = None
    eps: float = 1e-5
    dy: torch.Tensor | None = None

    def invoke(self, api, convert, inputs, **options):
        x, weight, bias, residual = map(convert, inputs)
        options |= {name: convert(value) for name, value in self.ragged.items()}
        options["residual"] = residual
        if self.kind == "folded":
            return api.folded_batch_norm(x, weight, bias, **options)
        options |= {"weight": weight, "eps": self.eps}
        if self.kind == "rms":
            return api.rms_norm(x, x.shape[-self.size :], **options)
        options["bias"] = bias
        if self.kind == "layer":
            return api.layer_norm(x, x.shape[-self.size :], **options)
        if self.kind == "group":
            return api.group_norm(x, self.size, **options)
        running = map(convert, self.given or (None, None))
        if self.kind == "batch":
            return api.batch_norm(x, *running, training=self.given is None, **options)
        return api.instance_norm(x, *running, use_input_stats=self.given is None, **options)

    @property
    def inputs(self):
        return self.x, self.weight, self.bias, self.residual

    def through_torch(self, dy):
        inputs = [t if t is None else t.detach().requires_grad_() for t in self.inputs]
        y = self.invoke(NF, lambda value: value, inputs, activation=self.activation[0])
        found = iter(torch.autograd.grad(y, [t for t in inputs if t is not None], dy))
        return y.detach(), [t if t is None else next(found) for t in inputs]

    def through_numpy(self, dy):
        saved = nk.Saved()
        y = self.invoke(nk, to_numpy, self.inputs, activation=self.activation[1], saved=saved)
        return to_torch(y), [to_torch(g) for g in nk.backward(saved, to_numpy(dy))[:4]]

    def through_cuda(self, dy):
        def moved(value):
            return value if value is None else value.cuda()

        inputs = [t if t is None else t.detach().cuda().requires_grad_() for t in self.inputs]
        y = self.invoke(NF, moved, inputs, activation=self.activation[0])
        found = iter(torch.autograd.grad(y, [t for t in inputs if t is not None], dy.cuda()))
        return y.detach().cpu(), [t if t is None else next(found).cpu() for t in inputs]

    def statistic_of_each_value(self):
        shape = self.x.shape
        index = torch.arange(self.x.numel()).reshape(shape)
        if self.kind in ("layer", "rms"):
            return index // max(1, math.prod(shape[-self.size :]))
        sample, channel = torch.unravel_index(index, shape)[:2]
        if "offsets" in self.ragged:
            sample = (sample[..., None] >= self.ragged["offsets"][1:]).sum(-1)
        if self.kind == "group":
            channel = channel // (shape[1] // self.size)
        return channel if self.kind == "batch" else sample * shape[1] + channel

    def check(self, interface="torch"):
        live = self.ragged.get("mask", torch.tensor(True)).expand(self.x.shape)
        x = torch.where(live, self.x.double(), 0)
        ids = self.statistic_of_each_value().flatten()
        rows = self.kind in ("layer", "rms")
        parameter_shape = x.shape[-self.size :] if rows else (x.shape[1], *[1] * (x.dim() - 2))

        def shaped(values, default):
            return default if values is None else values.double().reshape(parameter_shape)

        def mean(values):
            total = torch.bincount(ids, (values * live).flatten())
            count = torch.bincount(ids, live.flatten().double())
            return (total / count.clamp(min=1))[ids].reshape(x.shape)

        frozen = self.kind == "folded" or self.given is not None
        if frozen:
            centre, variance = self.given or (None, None)
            centred, r = x - shaped(centre, 0), (shaped(variance, 1 - self.eps) + self.eps) ** -0.5
        else:
            centred = x if self.kind == "rms" else x - mean(x) - mean(x - mean(x))
            r = (mean(centred**2) + self.eps) ** -0.5
        xh, gamma, beta = centred * r * live, shaped(self.weight, 1), shaped(self.bias, 0)
        residual = 0 if self.residual is None else torch.where(live, self.residual.double(), 0)
        z = (gamma * xh + beta + residual).requires_grad_()
        y = exactly(self.activation[0], z) * live
        magnitude = torch.ones_like(x)
        for term in (gamma * xh, beta, residual):
            magnitude = torch.maximum(magnitude, torch.as_tensor(term).abs())

        dy = self.dy
        if dy is None:
            # Either slope is right next to a kink, so no gradient is sent there.
            clear = torch.stack([(z - kink).abs() > 1e-4 * magnitude for kink in KINKS]).all(0)
            dy = torch.empty_like(self.x).copy_(torch.randn(x.shape) * clear)
        found_y, found = getattr(self, f"through_{interface}")(dy)
        assert found_y.dtype == self.x.dtype
        assert_within(found_y, y.detach(), magnitude)

        (g,) = torch.autograd.grad(y, z, dy.double())
        # A slope is itself a sum of terms of about 1, at an argument good to `magnitude`.
        size = dy.double().abs() * live * (1 if self.activation[0] is None else magnitude)
        dx, dx_size = gamma * g, abs(gamma) * size
        if not frozen:
            centring = self.kind != "rms"
            dx = dx - centring * mean(dx) - xh * mean(dx * xh)
            reach = xh.abs().clamp(min=1)
            dx_size = dx_size + centring * mean(dx_size) + reach * mean(dx_size * reach)
        expected = {
            "dx": (r * dx * live, r * dx_size),
            "dweight": (g * xh, size * xh.abs().clamp(min=1)),
            "dbias": (g, size),
            "dresidual": (g, size),
        }
        for (name, pair), gradient, source in zip(
            expected.items(), found, self.inputs, strict=True
        ):
            assert (gradient is None) == (source is None), name
            if source is not None:
                if name in ("dweight", "dbias"):
                    pair = [
                        part.sum_to_size(parameter_shape).reshape(source.shape) for part in pair
                    ]
                assert gradient.dtype == source.dtype, name
                assert_within(gradient, *pair, name, self.x.dtype)
        return found_y, found
