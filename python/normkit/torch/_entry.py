"""How converted models reach the engine.

Each function computes what PyTorch's own code would, fused with what follows it. For anything that
the engine does not take, or on which PyTorch would raise, it changes nothing and returns `None`,
and the caller runs the original code. With a `branch` the result is `(y, total)`.

`overwrite` says that nothing reads x again, so that the output may take its memory.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from normkit._call import Call
from normkit.torch._activation import Resolved
from normkit.torch._dispatch import run
from normkit.torch._operators import DEVICES

_PLAIN = (Tensor, nn.Parameter)
_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (torch.float32, torch.float64, *_HALVES)
_NEED_ONLY_SIGNS = ("relu", "leaky_relu", "clamped_relu")

# Each layer's kind, and the ranks that it takes as a batch.
_LAYERS: dict[type, tuple[str, Any]] = {
    nn.BatchNorm1d: ("batch", (2, 3)),
    nn.BatchNorm2d: ("batch", (4,)),
    nn.BatchNorm3d: ("batch", (5,)),
    nn.SyncBatchNorm: ("batch", range(2, 65)),
    nn.InstanceNorm1d: ("instance", (3,)),
    nn.InstanceNorm2d: ("instance", (4,)),
    nn.InstanceNorm3d: ("instance", (5,)),
    nn.GroupNorm: ("group", range(2, 65)),
    nn.LayerNorm: ("layer", range(1, 65)),
    nn.RMSNorm: ("rms", range(1, 65)),
}
LAYERS = frozenset(_LAYERS)


def run_layer(
    module: Any,
    x: Any,
    activation: Resolved | None = None,
    residual: Any = None,
    *,
    overwrite: bool = False,
    **more: Any,
) -> Any:
    """A norm of `torch.nn`, from its attributes as they are now.

    `more` may hold `scale`, `shift`, `branch`, `gate` and `axis`.
    """
    kind, ranks = _LAYERS.get(type(module), (None, ()))
    if type(x) not in _PLAIN or x.dim() not in ranks:
        return None
    weight, bias = module.weight, None if kind == "rms" else module.bias
    rest = (module.eps, activation, residual, overwrite, more)
    if kind in ("layer", "rms"):
        return _run(kind, x, weight, bias, *rest, module.normalized_shape)
    if kind == "group":
        return _run(kind, x, weight, bias, *rest, module.num_groups)
    training, tracks = module.training, module.track_running_stats
    mean, variance, momentum = module.running_mean, module.running_var, module.momentum
    if kind == "instance":
        if x.size(1) != module.num_features:
            return None
        state = (training or not tracks, momentum or 0.0, mean, variance, None)
        return _run(kind, x, weight, bias, *rest, None, *state)
    counter = module.num_batches_tracked if training and tracks else None
    if training and type(module) is nn.SyncBatchNorm:
        synchronises = distributed.is_available() and distributed.is_initialized()
        if synchronises or (tracks and counter is None):
            return None
    if training and not tracks:
        mean = variance = None
    if counter is not None and (counter.dtype != torch.int64 or mean is None):
        return None
    if momentum is None and counter is None:
        momentum = 0.0
    state = (training or (mean is None and variance is None), momentum, mean, variance, counter)
    return _run("batch", x, weight, bias, *rest, None, *state)


def _batch_norm(
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Any, ...]:
    return "batch", weight, bias, eps, None, training, momentum, running_mean, running_var


def _instance_norm(
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Any, ...]:
    return "instance", weight, bias, eps, None, use_input_stats, momentum, running_mean, running_var


def _group_norm(
    num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...]:
    return "group", weight, bias, eps, num_groups


def _layer_norm(
    normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...]:
    return "layer", weight, bias, eps, tuple(normalized_shape)


def _rms_norm(normalized_shape: Any, weight: Any = None, eps: Any = None) -> tuple[Any, ...]:
    return "rms", weight, None, eps, tuple(normalized_shape)


FUNCTIONS: dict[Any, Any] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    F.group_norm: _group_norm,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
}


def run_function(
    function: Any,
    x: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    activation: Resolved | None = None,
    residual: Any = None,
    *,
    overwrite: bool = False,
    **more: Any,
) -> Any:
    """`function(x, *args, **kwargs)`, for the norms of `torch.nn.functional`."""
    try:
        kind, weight, bias, eps, *settings = FUNCTIONS[function](*args, **kwargs)
    except (KeyError, TypeError):
        return None
    if len(settings) > 1 and (type(settings[1]) is not bool or settings[2] is None):
        return None
    return _run(kind, x, weight, bias, eps, activation, residual, overwrite, more, *settings)


def run_rows(
    x: Any,
    size: Any,
    weight: Any,
    bias: Any,
    eps: float,
    activation: Resolved | None = None,
    residual: Any = None,
    *,
    remove_mean: bool,
    weight_offset: float = 0.0,
    eps_is_floor: bool = False,
    overwrite: bool = False,
    **more: Any,
) -> Any:
    """A hand-written layer or RMS norm. The output has the type of x."""
    if weight_offset or eps_is_floor or (bias is not None and not remove_mean):
        return None
    kind = "layer" if remove_mean else "rms"
    return _run(kind, x, weight, bias, eps, activation, residual, overwrite, more, size)


def run_frozen(
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    eps: float,
    activation: Resolved | None = None,
    residual: Any = None,
    *,
    overwrite: bool = False,
) -> Any:
    """A hand-written BatchNorm with fixed statistics. The output has the type of x."""
    if type(x) in _PLAIN and x.requires_grad and torch.is_grad_enabled() and not overwrite:
        # The original code keeps no x for its backward pass, so the model is free to change it.
        x = x.clone()
    more: dict[str, Any] = {}
    rest = (eps, activation, residual, overwrite, more)
    return _run("batch", x, weight, bias, *rest, None, False, 0.0, mean, variance)


def prepare(x: Any, kind: str) -> Tensor | None:
    """`x` in the layout that PyTorch's output would have, or `None` if the engine cannot take it.

    Later code may depend on that layout, through `view` or through dropout's draws.
    """
    if type(x) not in _PLAIN or x.device.type not in DEVICES or x.dtype not in _FLOATS:
        return None
    tensor: Tensor = x
    if x.layout != torch.strided or x.is_nested:
        return None
    if x.is_contiguous():
        return tensor
    if kind == "rms":
        return None
    if kind == "batch" or (kind == "group" and x.is_cpu):
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
        if last is not None and x.is_contiguous(memory_format=last):
            return tensor
        if last is not None and _is_ordered_channels_last(x):
            return tensor.contiguous(memory_format=last)
    return tensor.contiguous()


def _is_ordered_channels_last(x: Tensor) -> bool:
    """PyTorch's test: each axis, from the channels through the last to the batch, steps further."""
    least = x.stride(1)
    if least == 0:
        return False
    for axis in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.size(axis) == 0 or x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return False
        least = x.stride(axis) * x.size(axis)
    return True


def _run(
    kind: Any,
    x: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    activation: Resolved | None,
    residual: Any,
    overwrite: bool,
    more: dict[str, Any],
    size: Any,
    training: bool = True,
    momentum: float | None = None,
    mean: Any = None,
    variance: Any = None,
    counter: Any = None,
) -> Any:
    x = prepare(x, kind)
    if x is None or x.numel() == 0 or any(value is not None for value in more.values()):
        return None
    types = set()
    for vector in (weight, bias, mean, variance):
        if vector is not None:
            if type(vector) not in _PLAIN or (kind not in ("layer", "rms") and vector.dim() != 1):
                return None
            types.add(vector.dtype)
    if len(types) > 1 or not (
        types <= {x.dtype} or (x.dtype in _HALVES and torch.float32 in types)
    ):
        return None
    if training and kind in ("batch", "instance", "group"):
        statistics = x.size(1) * (x.size(0) if kind == "instance" else 1) if x.dim() > 1 else 0
        if x.numel() == (size if kind == "group" else statistics) or not (kind == "group" or eps):
            return None
    fused, slopes = activation or (None, None)
    if residual is not None:
        if type(residual) not in _PLAIN or residual.is_nested or residual.dtype != x.dtype:
            return None
        if residual.layout != x.layout or residual.shape != x.shape:
            return None
        if fused is not None and fused[0] not in _NEED_ONLY_SIGNS and torch.is_grad_enabled():
            # The backward pass keeps the residual, which the model is free to change.
            residual = residual.clone()
    tensors = (x, weight, bias, residual, slopes, None, None)
    try:
        return run(
            Call(*tensors, kind, eps, fused, size, training, momentum, mean, variance, counter)
        )
    except (TypeError, ValueError):
        return None
