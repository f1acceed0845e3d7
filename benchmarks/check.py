"""Compares an engine's results with f64, so that nothing wrong is timed.

This guards the benchmark. The library's accuracy bounds are the business of its tests.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .cases import ROW_NORMS
from .engines.base import Results
from .engines.pytorch import eager
from .inputs import Inputs

_WHOLE_UP_TO = 1 << 20
"""Of a larger input, only the first and the last statistics are checked."""

_TENSORS = ["x", "dy", "residual", "branch", "dtotal", "scale", "shift", "gate"]
_TENSORS += ["weight", "bias", "mean", "variance"]

_TOLERANCE = {"f64": 1e-9, "f32": 1e-3, "f16": 1e-2, "bf16": 4e-2}
"""Wide enough for peers that round between operators, and so change slopes near a kink."""


class Reference:
    def __init__(self, data: Inputs) -> None:
        case = self._case = data.case
        self._axis, self._by_rows = 1, case.norm in ROW_NORMS
        if self._by_rows:
            covered = 1 if case.over_channels else len(case.shape) - 1
            others = (axis for axis in range(len(case.shape)) if axis != covered)
            self._axis = max(others, key=case.shape.__getitem__)
        self._kept = None
        width = case.channels // case.groups if case.groups else case.slot_dim or 1
        size = case.shape[self._axis]
        if case.elements > _WHOLE_UP_TO and size > 2 * width:
            self._kept = torch.tensor([*range(width), *range(size - width, size)])
        # On one channels-last sample, the gradient of PyTorch's instance norm is wrong.
        parts = {
            name: self._part(tensor).double().contiguous()
            for name in _TENSORS
            if (tensor := getattr(data, name)) is not None
        }
        parts["summary"] = torch.stack([self._part(row) for row in data.summary])
        shape = tuple(parts["x"].shape)
        groups = shape[1] // width if case.groups else 0
        part = replace(data, case=replace(case, shape=shape, groups=groups), **parts)
        self._expected = eager(part.private()).first_call()
        if self._by_rows and self._kept is not None:
            # The others sum over the rows that were left out.
            found = self._expected.items()
            self._expected = {name: value for name, value in found if value.shape == shape}

    def _part(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        shape, axis = self._case.shape, self._axis
        has_rows = tensor.ndim == len(shape) and tensor.shape[axis] == shape[axis]
        if self._kept is None or (self._by_rows and not has_rows):
            return tensor
        return tensor.index_select(min(self._axis, tensor.ndim - 1), self._kept)

    def fault(self, results: Results) -> str | None:
        """What is wrong with `results`, if anything."""
        for name, expected in self._expected.items():
            error, size = (self._part(results[name]) - expected).abs(), expected.abs()
            # A gradient may be far off at a kink, so gradients are judged on average.
            is_gradient = name.startswith("d")
            relative = error.mean() / size.mean() if is_gradient else (error / (size + 1)).max()
            if not relative <= _TOLERANCE[self._case.dtype]:
                return f"{name} is off by {relative:.2g}"
        return None
