"""Folding a trained BatchNorm."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from normkit import _native
from normkit.numpy._arguments import Array, dense_copy


def fold(
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """A trained BatchNorm's `scale` and `offset`, in float32 unless an argument is float64."""
    given = {"running_mean": running_mean, "running_var": running_var, "weight": weight}
    layer = [dense_copy(name, values) for name, values in {**given, "bias": bias}.items()]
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
    pair = dense_copy("scale", scale), dense_copy("offset", offset)
    weight = dense_copy("weight", weight)
    bias = np.zeros(np.size(pair[0]), weight.dtype) if bias is None else dense_copy("bias", bias)
    _native.fold_into_weights(pair, (weight, bias), layout, groups)
    return weight, bias
