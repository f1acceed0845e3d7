"""From a call to the route that runs it: the engine where it can, else the decomposition."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from normkit._call import Call, Fields, bad_value
from normkit._native import Record, torch_forward
from normkit.torch._autograd import Normalize, NormalizeIntoColumns
from normkit.torch._checkpoint import (
    is_repeat,
    may_repeat,
    recall_noise,
    recall_summary,
    same_route,
)
from normkit.torch._checks import check, check_like, check_tensor, check_vector, normalized_shape
from normkit.torch._decomposition import absorb, autocast_widens, decompose, prelu
from normkit.torch._operators import compiled_noise, has_operator, run_compiled
from normkit.torch._private import bare_apply, base_of, is_intercepted, without_dispatch_modes

_attach = bare_apply(Normalize)


def run(fields: Fields) -> Tensor:
    """Runs a call that has no `out`. An ordinary one goes no further than this function."""
    if fields[4] is None and not (is_dynamo_compiling() or may_repeat()):
        y: Tensor | tuple[Tensor, Record] | None = torch_forward(fields)
        if isinstance(y, tuple):
            y = _attach(fields[0], fields[1], fields[2], fields[3], None, (fields, *y))
        if y is not None:
            return y
    call = Call(*fields)
    if isinstance(call.x, Proxy):
        return _record(run, call)
    return _run_any(call) if call.slopes is None else _run_prelu(call)


def _run_any(call: Call) -> Tensor:
    x = call.x
    is_half = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    if is_half and autocast_widens(call.kind, x.device.type):
        call = call._replace(x=x.float())
    if call.residual is not None:
        call = _with_common_type(call)
    y: Tensor | tuple[Tensor, Record] | None = None
    if not is_dynamo_compiling():
        if call.running_mean is not None and call.training and is_repeat(call.running_mean):
            call = call._replace(running_mean=None, running_var=None, counter=None)
        if same_route(not is_intercepted(), "engine"):
            with without_dispatch_modes() if is_intercepted() else contextlib.nullcontext():
                y = torch_forward(call)
    if isinstance(y, tuple):
        y = _attach(*call[:5], (call, *y)) if call.out is None else _attach_out(call, y)
    if y is None:
        y = run_compiled(call) if is_dynamo_compiling() and has_operator(call) else decompose(call)
        if call.out is not None:
            y = _copied(call, y)
    return y


def run_sparse(call: Call, noise: float) -> Tensor:
    if isinstance(call.x, Proxy):
        return _record(run_sparse, call, noise)
    if noise and call.training:
        call = _with_noise(call, noise)
    if call.out is None:
        return run(call)
    out = call.out
    check_tensor("x", call.x, call.x)
    check_like("out", out, call.x)
    if call.residual is not None:
        check_like("residual", call.residual, call.x)
    if any(step == 0 and size > 1 for step, size in zip(out.stride(), out.shape, strict=True)):
        raise bad_value("out", "elements that do not overlap", f"the strides {list(out.stride())}")
    inputs = call[:4]
    if is_dynamo_compiling() or not torch.is_grad_enabled():
        return _run_any(call)
    if not any(getattr(tensor, "requires_grad", False) for tensor in (*inputs, out)):
        return _run_any(call)

    matrix = base_of(out)
    if matrix.is_leaf and matrix.requires_grad:
        raise bad_value("out", "a tensor that autograd lets change", "a leaf that requires grad")
    # The backward pass needs the inputs as they are now, and all views share one version.
    x, weight, bias, residual = (
        tensor.clone() if _is_view_of(tensor, matrix) else tensor for tensor in inputs
    )
    call = call._replace(x=x, weight=weight, bias=bias, residual=residual)
    if _columns(out) is None:
        return _copied(call, run(call._replace(out=None)))
    return _run_any(call)


def run_data(call: Call, sync_stats: bool) -> Tensor:
    if isinstance(call.x, Proxy):
        return _record(run_data, call, sync_stats)
    summary, first = call.summary, recall_summary(call.x, call.summary, call.training)
    if first is not None:
        return run(call._replace(summary=first, training=False))
    if not (
        call.training and sync_stats and distributed.is_available() and distributed.is_initialized()
    ):
        return run(call)
    check(call)
    increment = summary[0].new_empty(3, summary[0].numel())
    y = run(call._replace(increment=increment))
    distributed.all_reduce(increment)
    absorb(summary, increment, call.momentum or 0.0)
    return y


def _record(function: Callable[..., Tensor], call: Call, *arguments: Any) -> Tensor:
    """Under `torch.fx`, the whole call is one node."""
    y: Tensor = call.x.tracer.create_proxy("call_function", function, (call, *arguments), {})
    return y


def _copied(call: Call, y: Tensor) -> Tensor:
    out: Tensor = call.out
    return out.copy_(y)


def _run_prelu(call: Call) -> Tensor:
    x, slopes = call.x, call.slopes
    check_tensor("x", x, x)
    check_vector("slopes", slopes, x, 1 if slopes.numel() == 1 or x.dim() < 2 else x.size(1))
    # PReLU's slopes run along axis 1, and the engine's along the weight.
    along_weight = call.kind not in ("layer", "rms") or slopes.numel() == 1
    if along_weight or (x.dim() == 2 and len(normalized_shape(call)) == 1):
        y = _run_any(call)
    else:
        y = prelu(run(call._replace(slopes=None, activation=None)), slopes)
    device = y.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and y.dtype != torch.float64:
        return y.to(torch.get_autocast_dtype(device))
    return y


def _with_common_type(call: Call) -> Call:
    """Promotes x and the residual as `+` does, since autocast often leaves them different."""
    x, residual = call.x, call.residual
    if not (isinstance(x, Tensor) and isinstance(residual, Tensor)) or x.dtype == residual.dtype:
        return call
    check_tensor("x", x, x)
    check_tensor("residual", residual, x)
    dtype = torch.promote_types(x.dtype, residual.dtype)
    return call._replace(x=x.to(dtype), residual=residual.to(dtype))


def _with_noise(call: Call, strength: float) -> Call:
    """Noise only changes one step's weight and bias, so autograd can carry it."""
    check(call._replace(residual=None))
    x = call.x
    # A recomputation draws too, so that the random operators after it repeat as well.
    fresh = torch.randn(
        2, x.size(1), device=x.device, dtype=torch.promote_types(x.dtype, torch.float32)
    )
    layer = call.weight if call.running_var is None else call.running_var
    is_compiled = is_dynamo_compiling() and has_operator(call)
    gain, shift = strength * (compiled_noise if is_compiled else recall_noise)(
        x.detach(), layer, fresh
    )
    weight = 1 if call.weight is None else call.weight.flatten()
    bias = 0 if call.bias is None else call.bias.flatten()
    return call._replace(weight=weight * (1 + gain), bias=bias + weight * shift)


def _is_view_of(tensor: Any, matrix: Tensor) -> bool:
    return isinstance(tensor, Tensor) and bool(torch._C._is_alias_of(tensor, matrix))  # type: ignore[attr-defined]


def _columns(out: Tensor) -> range | None:
    """The columns that `out` is of the matrix that it views, if it is that simple."""
    matrix = base_of(out)
    if matrix is out:
        return range(out.size(1))
    same_rows = matrix.dim() == 2 and matrix.size(0) == out.size(0) and matrix.dtype == out.dtype
    if not same_rows or matrix.stride() != out.stride() or out.stride(1) != 1:
        return None
    first = int(out.storage_offset() - matrix.storage_offset())
    return range(first, first + out.size(1)) if 0 <= first <= matrix.size(1) - out.size(1) else None


def _attach_out(call: Call, result: tuple[Any, ...]) -> Tensor:
    out, columns = call.out, _columns(call.out)
    assert columns is not None
    matrix = base_of(out)
    finished = (call._replace(out=None), *result)
    written: Tensor = NormalizeIntoColumns.apply(*call[:5], finished, matrix, columns)
    return written if matrix is out else written[:, columns.start : columns.stop]
