"""A case's random tensors, which every engine shares."""

import functools
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from .cases import PACKED_SAMPLES, ROW_NORMS, VALID_SHARE, Case

DTYPES = {"f32": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Inputs:
    """Tensors like `x` are shaped `case.shape`, with the strides of `case.layout`."""

    case: Case
    x: Tensor
    dy: Tensor | None
    residual: Tensor | None
    branch: Tensor | None
    dtotal: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    summary: Tensor
    """DataNorm's batch size, sum and square sum, as three rows."""
    mask: Tensor | None
    lengths: list[int]
    """The valid positions of each padded sample, or the rows of each packed one."""

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    @property
    def differentiable(self) -> dict[str, Tensor]:
        """The tensors that a step has gradients for, under their gradients' names."""
        names = ["x", "residual", "weight", "bias", "scale", "shift", "branch", "gate"]
        return {f"d{name}": value for name in names if (value := getattr(self, name)) is not None}

    def private(self) -> "Inputs":
        """The same data, with state of its own for one engine to update."""
        leaves = {
            name[1:]: value.detach().requires_grad_(self.case.training)
            for name, value in self.differentiable.items()
        }
        state = {name: getattr(self, name).clone() for name in ["mean", "variance", "summary"]}
        return replace(self, **leaves, **state)


def stored(case: Case, tensor: Tensor) -> Tensor:
    """The view whose axes are in the order of memory."""
    return tensor.movedim(1, -1) if case.layout == "last" else tensor


def stored_shape(case: Case) -> tuple[int, ...]:
    return tuple(stored(case, torch.empty(case.shape, device="meta")).shape)


def logical(case: Case, tensor: Tensor) -> Tensor:
    """The inverse of `stored`."""
    return tensor.movedim(-1, 1) if case.layout == "last" else tensor


def _seeded() -> torch.Generator:
    """For the default device, which is where the inputs are made."""
    return torch.Generator(torch.empty(0).device).manual_seed(0)


@functools.cache
def _noise() -> dict[str, Tensor]:
    """Blocks that large inputs repeat, since drawing them would take longer than timing them."""
    prime = 1_000_003
    x, dy, residual, dtotal = torch.randn(4, prime, generator=_seeded())
    # A dy with a mean and a trend in x makes every term of the backward pass count.
    return {"x": 2 * x + 0.5, "dy": dy + 0.5 * x + 0.5, "residual": residual, "dtotal": dtotal}


def _like_x(case: Case, name: str) -> Tensor:
    block = _noise()[name][: case.elements].to(DTYPES[case.dtype])
    flat = block.repeat(-(-case.elements // len(block)))[: case.elements]
    return logical(case, flat.view(stored_shape(case))).detach()


def make_inputs(case: Case) -> Inputs:
    generator = _seeded()
    # Models keep BatchNorm's and GroupNorm's parameters in f32 beside half data.
    narrow = case.norm in ROW_NORMS or case.dtype == "f64"
    parameter_type = DTYPES[case.dtype] if narrow else torch.float32

    def per_channel(low: float, high: float) -> Tensor:
        values = torch.empty(case.channels).uniform_(low, high, generator=generator)
        return values.to(parameter_type)

    def per_sample(wanted: bool) -> Tensor | None:
        if not wanted:
            return None
        values = torch.empty(case.shape[0], 1, case.channels).uniform_(-1, 1, generator=generator)
        return values.to(DTYPES[case.dtype])

    x = _like_x(case, "x")
    if case.slot_dim:
        shows = x[:, :: case.slot_dim]
        shows.copy_(torch.rand(shows.shape, generator=generator) < 0.7)

    mask, lengths = None, []
    if case.masked:
        samples, _, longest = case.shape
        shares = torch.linspace(1, 2 * VALID_SHARE - 1, samples)
        lengths = (shares * longest).round().int().tolist()
        mask = torch.arange(longest) < torch.tensor(lengths).view(-1, 1, 1)
    if case.packed:
        ends = torch.linspace(0.5, 1.5, PACKED_SAMPLES).cumsum(0) / PACKED_SAMPLES * case.shape[0]
        lengths = ends.round().int().diff(prepend=torch.zeros(1, dtype=torch.int)).tolist()

    mean, variance = per_channel(0, 1), per_channel(3, 5)
    return Inputs(
        case,
        x,
        dy=_like_x(case, "dy") if case.training else None,
        residual=_like_x(case, "residual") if case.residual else None,
        branch=_like_x(case, "residual") if case.added else None,
        dtotal=_like_x(case, "dtotal") if case.added and case.training else None,
        scale=per_sample(case.modulated),
        shift=per_sample(case.modulated),
        gate=per_sample(case.gated),
        # Diffusion transformers leave the weight and the bias to their modulation.
        weight=None if case.norm == "data" or case.modulated else per_channel(0.5, 1.5),
        bias=None if case.norm in ("data", "rms") or case.modulated else per_channel(-0.5, 0.5),
        mean=mean,
        variance=variance,
        summary=1e4 * torch.stack([torch.ones_like(mean), mean, variance]).double(),
        mask=mask,
        lengths=lengths,
    )
