"""The checks that the engine makes, for calls that do not reach it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._call import SUMMARY, Call, bad_type, bad_value

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_fraction(name: str, value: float | None) -> None:
    if value is None or not 0 <= value <= 1:
        raise bad_value(name, "0 to 1", value)


def check_magnitude(name: str, value: float | None) -> None:
    if value is None or not 0 <= value < math.inf:
        raise bad_value(name, "a finite number of at least 0", value)


def check_divisor(name: str, divisor: int, channels: int) -> None:
    if divisor <= 0 or channels % divisor != 0:
        raise bad_value(name, f"a divisor of the {channels} channels", divisor)


def check_data_settings(eps: float | None, decay: float | None) -> None:
    if eps is None or not 0 <= eps <= 1e-3:
        raise bad_value("eps", "0 to 0.001 for DataNorm", eps)
    check_fraction("decay", decay)


def check_tensor(
    name: str, tensor: Any, x: Tensor, dtypes: Sequence[torch.dtype] = _FLOATS
) -> None:
    if not isinstance(tensor, Tensor):
        raise bad_type(name, "a tensor", type(tensor).__name__)
    if tensor.dtype not in dtypes:
        raise bad_type(name, " or ".join(map(str, dtypes)), tensor.dtype)
    if tensor.device != x.device:
        raise bad_value(name, f"the device of x, {x.device}", tensor.device)


def check_vector(name: str, tensor: Any, x: Tensor, count: int) -> None:
    if tensor is not None:
        check_tensor(name, tensor, x)
        if tensor.numel() != count:
            raise bad_value(name, f"{count} values", tensor.numel())


def check_like(name: str, tensor: Any, x: Tensor) -> None:
    if tensor is not None:
        check_tensor(name, tensor, x, (x.dtype,))
        _check_shape(name, tensor, x.shape)


def check_rank(x: Tensor, lowest: int, highest: float = math.inf) -> None:
    if not lowest <= x.dim() <= highest:
        span = f"{lowest}" if lowest == highest else f"{lowest} to {highest}"
        expected = f"at least {lowest}" if highest == math.inf else span
        raise bad_value("x", f"{expected} axes", f"the shape {list(x.shape)}")


def normalized_shape(call: Call) -> tuple[int, ...]:
    return tuple(call.size) if isinstance(call.size, Sequence) else (call.size,)


def check(call: Call) -> None:
    x = call.x
    check_tensor("x", x, x)
    check_like("residual", call.residual, x)
    if call.kind != "rms" or call.eps is not None:
        check_magnitude("eps", call.eps)
    if call.activation is not None and not -math.inf < call.activation[1] <= math.inf:
        raise bad_value("activation", "finite settings", call.activation)
    if call.kind in ("layer", "rms"):
        _check_rows(call)
    else:
        _check_channels(call)


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise bad_value(name, f"the shape {list(shape)}", list(tensor.shape))


def _check_rows(call: Call) -> None:
    x, shape = call.x, normalized_shape(call)
    if not 0 < len(shape) <= x.dim() or any(
        x.size(axis - len(shape)) != size for axis, size in enumerate(shape)
    ):
        expected = f"the last axes of the input's shape {list(x.shape)}"
        raise bad_value("normalized_shape", expected, list(shape))
    for name, parameter in (("weight", call.weight), ("bias", call.bias)):
        if parameter is not None:
            check_tensor(name, parameter, x)
            _check_shape(name, parameter, shape)


def _check_channels(call: Call) -> None:
    x, kind = call.x, call.kind
    is_matrix = kind == "sparse" or call.offsets is not None
    is_matrix = is_matrix or (kind == "data" and call.size is not None)
    check_rank(x, 2, 2 if is_matrix else 5 if kind == "data" else math.inf)
    channels = x.size(1)
    folded = kind == "folded"
    if folded and (call.weight is None or call.bias is None):
        raise bad_value("scale and offset", "both", None)
    check_vector("scale" if folded else "weight", call.weight, x, channels)
    check_vector("offset" if folded else "bias", call.bias, x, channels)
    if call.mask is not None:
        _check_mask(call.mask, x)
    if call.offsets is not None:
        _check_offsets(call.offsets, x)
    if kind == "group":
        check_divisor("num_groups", call.size, channels)
    elif kind == "data":
        _check_summary(call)
    elif not folded:
        _check_running(call)


def _check_running(call: Call) -> None:
    running = (("running_mean", call.running_mean), ("running_var", call.running_var))
    has_running = call.running_mean is not None or call.running_var is not None
    for name, values in running:
        if values is None and (has_running or not call.training):
            raise bad_value(name, "a value a channel", None)
        check_vector(name, values, call.x, call.x.size(1))
    if call.momentum is not None or (call.training and has_running and call.counter is None):
        check_fraction("momentum", call.momentum)


def _check_summary(call: Call) -> None:
    x = call.x
    check_data_settings(call.eps, call.momentum)
    if call.size is not None:
        check_divisor("slot_dim", call.size, x.size(1))
    for name, values in zip(SUMMARY, call.summary, strict=True):
        check_tensor(name, values, x, (torch.float64,))
        check_vector(name, values, x, x.size(1))
        valid = values.isfinite() if name == "batch_sum" else values.isfinite() & (values > 0)
        _check_values(valid, f"{name}: expected finite values, above 0 but for batch_sum")


def _check_mask(mask: Tensor, x: Tensor) -> None:
    check_tensor("mask", mask, x, (torch.bool,))
    full = [x.size(0), 1, *x.shape[2:]]
    sizes = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.dim() > x.dim() or any(size != 1 and size != whole for size, whole in sizes):
        raise bad_value("mask", f"a shape that broadcasts to {full}", list(mask.shape))


def _check_offsets(offsets: Tensor, x: Tensor) -> None:
    check_tensor("offsets", offsets, x, (torch.int32, torch.int64))
    if offsets.dim() != 1 or offsets.size(0) == 0:
        expected = "1 axis with one more entry than samples"
        raise bad_value("offsets", expected, f"the shape {list(offsets.shape)}")
    ordered = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] == 0) & (offsets[-1] == x.size(0))
    _check_values(ordered, "offsets: expected entries from 0 to the row count that never decrease")


def _check_values(valid: Tensor, message: str) -> None:
    """A check that survives tracing. On an accelerator it would end the process, so none runs."""
    if valid.device.type == "cpu":
        torch._assert_async(valid.all(), message)
