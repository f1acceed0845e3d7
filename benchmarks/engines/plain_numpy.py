"""Each case in NumPy alone, in place wherever that is possible."""

from itertools import pairwise

import numpy as np

from ..cases import BATCH_NORMS, DATA_DECAY, DATA_EPS, EPS, LEAK, MOMENTUM, ROW_NORMS
from ..inputs import Inputs
from .arrays import Arrays, array_runner, arrays_like_x, to_array
from .base import Runner


def _activate(name: str | None, z: np.ndarray, training: bool) -> np.ndarray | None:
    """Activates `z` in place, and returns the slopes that a step needs."""
    if name == "silu":
        sigmoid = 1 / (1 + np.exp(-z))
        z *= sigmoid
        return sigmoid + z * (1 - sigmoid) if training else None
    if name == "tanh":
        np.tanh(z, out=z)
        return 1 - z * z if training else None
    if name == "leaky_relu":
        np.maximum(z, LEAK * z, out=z)
        return np.maximum(z > 0, z.dtype.type(LEAK)) if training else None
    if name == "relu6":
        np.clip(z, 0, 6, out=z)
        return (z > 0) & (z < 6) if training else None
    if name == "relu":
        np.maximum(z, 0, out=z)
        return z > 0 if training else None
    return None


class _Norm:
    """Sees every tensor as `[samples, outer, groups, channels of a group, inner]`."""

    def __init__(self, data: Inputs, working: np.dtype) -> None:
        self.case = case = data.case
        groups = 1 if case.norm in ROW_NORMS else case.groups or case.channels
        samples = 1 if case.packed or case.norm in BATCH_NORMS else case.shape[0]
        planar = case.has_layouts and case.layout == "first"
        inner = case.elements // (case.shape[0] * case.channels) if planar else 1
        self.shape = (samples, -1, groups, case.channels // groups, inner)
        self.weight, self.bias, self.mean, self.variance = (
            None if vector is None else to_array(vector).astype(working).reshape(groups, -1, 1)
            for vector in [data.weight, data.bias, data.mean, data.variance]
        )
        self.mask = data.mask.numpy().reshape(samples, -1, 1, 1, inner) if case.masked else None

    def _average(self, values: np.ndarray) -> np.ndarray:
        """Of values that are 0 where the mask is false."""
        if self.mask is None:
            return values.mean((1, 3, 4), keepdims=True)
        count = self.mask.sum((1, 3, 4), keepdims=True, dtype=values.dtype) * values.shape[3]
        return values.sum((1, 3, 4), keepdims=True) / count

    def _masked(self, values: np.ndarray) -> np.ndarray:
        return values if self.mask is None else np.where(self.mask, values, 0)

    def __call__(self, tensors: Arrays) -> Arrays:
        case = self.case
        tensors = {name: array.reshape(self.shape) for name, array in tensors.items()}
        x = self._masked(tensors["x"])
        if case.given_statistics:
            scale = self.weight / np.sqrt(self.variance + EPS)
            y = x * scale
            y += self.bias - self.mean * scale
        else:
            mean = None if case.norm == "rms" else self._average(x)
            centred = x if mean is None else self._masked(x - mean)
            variance = self._average(centred * centred)
            scale = 1 / np.sqrt(variance + EPS)
            whitened = centred * scale if mean is None else np.multiply(centred, scale, out=centred)
            y = np.multiply(whitened, self.weight, out=None if case.training else whitened)
            if self.bias is not None:
                y += self.bias
        if case.residual:
            y += tensors["residual"]
        slopes = _activate(case.activation, y, case.training)
        if not case.training:
            return {"y": self._masked(y)}

        if case.norm in BATCH_NORMS:
            self.mean += MOMENTUM * (mean[0, 0] - self.mean)
            self.variance += MOMENTUM * (variance[0, 0] - self.variance)
        dz = self._masked(tensors["dy"] if slopes is None else tensors["dy"] * slopes)
        dweight, dbias = (dz * whitened).sum((0, 1, 4)), dz.sum((0, 1, 4))
        dx = dz * self.weight
        whitened *= self._average(dx * whitened)
        if mean is not None:
            dx -= self._average(dx)
        dx -= whitened
        dx *= scale
        gradients = {"dx": self._masked(dx), "dweight": dweight, "dbias": dbias, "dresidual": dz}
        return {"y": self._masked(y), **gradients}


def _packed(norm: _Norm, tensors: Arrays, offsets: list[int]) -> Arrays:
    parts = [
        norm({name: array[start:end] for name, array in tensors.items()})
        for start, end in pairwise(offsets)
    ]
    joined = {name: np.hstack([part[name] for part in parts]) for name in {"y", "dx"} & {*parts[0]}}
    sums = {name: sum(part[name] for part in parts) for name in {"dweight", "dbias"} & {*parts[0]}}
    return joined | sums


def _data_norm(tensors: Arrays, summary: np.ndarray, slot_dim: int) -> Arrays:
    x, (size, total, square_sum) = tensors["x"], summary
    mean, scale = (total / size).astype(x.dtype), np.sqrt(size / square_sum).astype(x.dtype)
    y = x - mean
    if slot_dim:
        live = np.repeat(np.abs(x[:, ::slot_dim]) >= 1e-7, slot_dim, axis=1)
        y *= live
    if "dy" not in tensors:
        return {"y": np.multiply(y, scale, out=y)}
    rows = live.sum(0) if slot_dim else np.full(len(mean), len(x))
    divisor = np.maximum(rows, 1) if slot_dim else 1
    sums, squares = y.sum(0) + rows * mean, np.einsum("ij,ij->j", y, y)
    summary *= DATA_DECAY
    summary += [rows / divisor, sums / divisor, squares / divisor + rows * DATA_EPS]
    dx = tensors["dy"] * scale
    if slot_dim:
        dx *= live
    return {"y": np.multiply(y, scale, out=y), "dx": dx}


def plain_numpy(data: Inputs) -> Runner | None:
    case = data.case
    if case.is_extended:
        return None
    arrays = arrays_like_x(data)
    dtype = arrays["x"].dtype
    # NumPy has no fast half arithmetic, so it is best to convert at both ends.
    working = np.promote_types(dtype, np.float32)
    norm, summary, offsets = _Norm(data, working), data.summary.numpy(), data.offsets

    def call() -> Arrays:
        tensors = {name: array.astype(working, copy=False) for name, array in arrays.items()}
        if case.norm == "data":
            found = _data_norm(tensors, summary, case.slot_dim)
        else:
            found = _packed(norm, tensors, offsets) if case.packed else norm(tensors)
        return found | {
            name: found[name].astype(dtype, copy=False) for name in {"y", "dx"} & {*found}
        }

    return array_runner(case, call)
