"""Norms on NumPy arrays: `y = act(weight * xh + bias + residual)`.

Every function returns `y`, in the type of `x` and, for channels first or last, its memory layout.
They share these keywords:

- `activation`: a name such as `"relu"` or `"gelu_tanh"`, or a name with its settings:
  `("leaky_relu", slope)`, `("clamped_relu", max)`, `("elu", alpha)`,
  `("hardsigmoid", alpha, beta)` or `("prelu", slopes)`.
- `residual`: an array like `x`, added before the activation.
- `channel_axis`: the axis of the channels, such as -1 for NHWC.
- `out`: the array to write, which may be `x` or some columns of a wider matrix.
- `saved`: a `Saved` to fill, for `backward`.

Layer and RMS norm compute `act(((weight + weight_offset) * xh + bias) * (1 + scale) + shift +
residual)`, where `scale` and `shift` broadcast against `x`. With `axis` they normalise over that
one axis, whose size is then `normalized_shape`.
"""

from normkit._native import set_num_threads
from normkit.numpy._folding import fold, fold_into_weights
from normkit.numpy._norms import (
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    data_norm,
    folded_batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
    sparse_batch_norm,
)
from normkit.numpy._passes import Gradients, Saved, backward
from normkit.numpy._summary import Summary

__all__ = [
    "Gradients",
    "Saved",
    "Summary",
    "add_layer_norm",
    "add_rms_norm",
    "backward",
    "batch_norm",
    "data_norm",
    "fold",
    "fold_into_weights",
    "folded_batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "set_num_threads",
    "sparse_batch_norm",
]

# Pickles name the public module, so that they outlast a move.
Summary.__module__ = Gradients.__module__ = __name__
