"""How converted models reach the engine.

Each function computes what PyTorch's own code would, fused with what follows it. For anything that
the engine does not take, or on which PyTorch would raise, it changes nothing and returns `None`,
and the caller runs the original code. With a `branch` the result is `(y, total)`.

The caller has seen that nothing observes it. `overwrite` says that nothing reads x again, so
that the output may take its memory.
"""

from typing import Any

import torch
from torch import Tensor, distributed, is_grad_enabled, nn
from torch.nn import functional as F

from normkit._native import torch_forward
from normkit.torch._activation import Resolved
from normkit.torch._checkpoint import may_repeat
from normkit.torch._description import describe, spec_of
from normkit.torch._dispatch import HALVES, NO_STATE, run_call, run_directly
from normkit.torch._operators import DEVICES
from normkit.torch._private import affine_of, batch_norm_tensors, buffers_of, running_of, weight_of

_PLAIN = (Tensor, nn.Parameter)
_FLOATS = (torch.float32, torch.float64, *HALVES)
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
    if type(module) is nn.BatchNorm2d and not (module.training or more or is_grad_enabled()):
        try:
            tensors = batch_norm_tensors(module)
            if (
                x.dim() == 4
                and (y := _infer(x, *tensors, module.eps, activation, residual, overwrite))
                is not None
            ):
                return y
        except (AttributeError, KeyError):
            pass
    kind, ranks = _LAYERS.get(type(module), (None, ()))
    if type(x) not in _PLAIN or x.dim() not in ranks:
        return None
    weight, bias = (weight_of(module), None) if kind == "rms" else affine_of(module)
    if kind in ("layer", "rms", "group"):
        size = module.num_groups if kind == "group" else module.normalized_shape
        return _run(kind, x, weight, bias, module.eps, size, activation, residual, overwrite, more)
    training, tracks, momentum = module.training, module.track_running_stats, module.momentum
    if kind == "instance":
        if x.is_nested or x.size(1) != module.num_features:
            return None
        (mean, variance), counter = running_of(module), None
        training = training or not tracks
    else:
        mean, variance, counter = buffers_of(
            module, "running_mean", "running_var", "num_batches_tracked"
        )
        if not training:
            training, counter = mean is None and variance is None, None
        elif type(module) is nn.SyncBatchNorm and (
            _is_distributed() or (tracks and counter is None)
        ):
            return None
        elif not tracks:
            mean = variance = counter = None
        elif mean is None:
            return None
    if momentum is None and counter is None:
        momentum = 0.0
    tracking = (training, momentum, mean, variance, counter)
    return _run(
        kind, x, weight, bias, module.eps, None, activation, residual, overwrite, more, tracking
    )


def _infer(
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    eps: Any,
    activation: Resolved | None,
    residual: Any,
    overwrite: bool,
) -> Any:
    """BatchNorm by given statistics with gradients off, if the tensors need no thought.

    Between convolutions the interpreter's caches are cold, and each Python call costs 2 us. So the
    commonest inference goes straight to the engine.
    """
    fused, slopes = activation or (None, None)
    try:
        if (
            slopes is None
            and x.dtype is weight.dtype is mean.dtype
            and (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))
        ):
            inputs = (spec_of("batch", eps, fused, None, False), False, x, weight, bias, residual)
            return torch_forward(
                *inputs, running_mean=mean, running_var=variance, overwrite=overwrite
            )
    except (AttributeError, RuntimeError, TypeError, ValueError):
        pass
    return None


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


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
    call: tuple[Any, tuple[Any, ...], dict[str, Any]],
    x: Any,
    activation: Resolved | None = None,
    residual: Any = None,
    *,
    overwrite: bool = False,
    **more: Any,
) -> Any:
    """`function(x, *args, **kwargs)`, for the norms of `torch.nn.functional`."""
    function, args, kwargs = call
    try:
        kind, weight, bias, eps, size, *given = FUNCTIONS[function](*args, **kwargs)
    except (KeyError, TypeError):
        return None
    if given and (type(given[0]) is not bool or given[1] is None):
        return None
    tracking = (*given, None) if given else None
    return _run(kind, x, weight, bias, eps, size, activation, residual, overwrite, more, tracking)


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
    kind = "layer" if remove_mean else "rms"
    size = tuple(size) if isinstance(size, list) else size
    is_rms_of_rows = not remove_mean and more.get("axis") is None
    if is_rms_of_rows and type(x) in _PLAIN and x.layout is torch.strided and not x.is_contiguous():
        # The original's operators keep x's order of axes, and the engine's rows would not.
        return None
    more.update(weight_offset=weight_offset, eps_is_floor=eps_is_floor)
    return _run(kind, x, weight, bias, eps, size, activation, residual, overwrite, more)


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
    if not is_grad_enabled():
        y = _infer(x, weight, bias, mean, variance, eps, activation, residual, overwrite)
        if y is not None:
            return y
    elif type(x) in _PLAIN and x.requires_grad and not overwrite:
        # The original code keeps no x for its backward pass, so the model is free to change it.
        x = x.clone()
    tracking = (False, 0.0, mean, variance, None)
    return _run("batch", x, weight, bias, eps, None, activation, residual, overwrite, {}, tracking)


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
    if kind == "rms" and (not x.is_cpu or (x.dim() in (4, 5) and _is_ordered_channels_last(x))):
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
    size: Any,
    activation: Resolved | None,
    residual: Any,
    overwrite: bool,
    more: dict[str, Any],
    tracking: tuple[Any, ...] | None = None,
) -> Any:
    """`tracking` is whether it trains, the momentum, the running statistics and the counter."""
    if type(x) not in _PLAIN or x.layout is not torch.strided or x.is_nested:
        return None
    # Over one axis, the output keeps x's layout.
    if not (x.is_contiguous() or more.get("axis") is not None):
        x = prepare(x, kind)
        if x is None:
            return None
    dtype, count = x.dtype, x.numel()
    of_vectors = getattr(bias if weight is None else weight, "dtype", None)
    fused, slopes = activation or (None, None)
    state = NO_STATE
    if tracking is None:
        settings: tuple[Any, ...] = (kind, eps, fused, size)
        if count == 0 or (kind == "group" and count == size):
            return None
    else:
        training, momentum, mean, variance, counter = tracking
        settings = (kind, eps, fused, None, training, momentum)
        state = {"running_mean": mean, "running_var": variance, "num_batches_tracked": counter}
        if count == 0 or (training and (not eps or _has_single_values(kind, x.shape, count))):
            return None
        if mean is not None:
            if of_vectors is not None and getattr(mean, "dtype", None) is not of_vectors:
                return None
            of_vectors = getattr(mean, "dtype", None)
    is_alike = of_vectors is dtype or of_vectors is None
    if not (is_alike or (of_vectors is torch.float32 and dtype in HALVES)):
        return None
    if residual is not None:
        if not _is_like(residual, x) or residual.dtype is not dtype:
            return None
        if fused is not None and fused[0] not in _NEED_ONLY_SIGNS and is_grad_enabled():
            # The backward pass keeps the residual, which the model is free to change.
            residual = residual.clone()
    inputs: tuple[Any, ...] = (x, weight, bias, residual, slopes)
    if more:
        parts = _modulation(x, more)
        if parts is None:
            return None
        inputs += parts
        if kind in ("layer", "rms"):
            offset, is_floor = more.get("weight_offset", 0.0), more.get("eps_is_floor", False)
            settings += (True, None, more.get("axis"), offset, is_floor)
        elif more.get("axis") is not None:
            return None
    if overwrite:
        state = {**state, "overwrite": True}
    is_logged = (tracking is not None or is_grad_enabled()) and may_repeat()
    result = None if is_logged else run_directly(settings, inputs, state)
    return _run_generally(settings, inputs, state) if result is None else result


def _run_generally(
    settings: tuple[Any, ...], inputs: tuple[Any, ...], state: dict[str, Any]
) -> Any:
    state = {name: value for name, value in state.items() if name != "overwrite"}
    if not all(part is None or type(part) in _PLAIN for part in (*inputs, *state.values())):
        return None
    try:
        return run_call(describe(settings, inputs, state), engine_only=True)
    except (TypeError, ValueError):
        return None


def _has_single_values(kind: str, shape: torch.Size, count: int) -> bool:
    """Whether each statistic has one value, which PyTorch refuses."""
    return len(shape) < 2 or count == (shape[1] if kind == "batch" else shape[0] * shape[1])


def _is_like(part: Any, x: Tensor) -> bool:
    is_dense = type(part) in _PLAIN and part.layout is torch.strided and not part.is_nested
    return is_dense and part.shape == x.shape


def _modulation(x: Tensor, more: dict[str, Any]) -> tuple[Any, ...] | None:
    """The scale, shift, branch and gate, unless one would widen the result's type."""
    parts = (more.get("scale"), more.get("shift"), more.get("branch"), more.get("gate"))
    for part in parts:
        if part is None:
            continue
        if type(part) not in _PLAIN or not part.is_floating_point():
            return None
        if part.dtype is not x.dtype and torch.promote_types(part.dtype, x.dtype) != x.dtype:
            return None
    return parts if parts[2] is None or _is_like(parts[2], x) else None
