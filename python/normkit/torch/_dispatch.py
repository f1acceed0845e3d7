"""From a call to the route that runs it: the engine where it can, else the decomposition."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import functional as F

from normkit._call import SUMMARY, bad_value
from normkit._native import is_intercepted, run_directly, spec_of, torch_forward
from normkit.torch._autograd import NormalizeIntoColumns
from normkit.torch._autograd import attach as attach_own
from normkit.torch._checkpoint import (
    is_repeat,
    recall_noise,
    recall_summary,
    same_route,
)
from normkit.torch._checks import check, check_tensors
from normkit.torch._decomposition import absorb, autocast_widens, decompose, finish, prelu
from normkit.torch._description import INPUTS, STATE, Call, describe
from normkit.torch._exchange import is_distributed
from normkit.torch._operators import compiled_noise, has_operator, run_compiled
from normkit.torch._private import base_of, is_jit_tracing, without_dispatch_modes

Attach = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]
NO_STATE: dict[str, Any] = {}
HALVES = (torch.float16, torch.bfloat16)


def run(
    settings: tuple[Any, ...], inputs: tuple[Any, ...], state: dict[str, Any] = NO_STATE
) -> Any:
    """Returns y, or `(y, total)` after an add. `inputs` has at least the first five."""
    result = None if is_dynamo_compiling() else run_directly(settings, inputs, state)
    return run_call(describe(settings, inputs, state)) if result is None else result


def run_call(call: Call, attach: Attach = attach_own) -> Any:
    """Any call. With a converted model's `attach`, one that the engine declines gives `None`."""
    if isinstance(call.x, Proxy) or isinstance(call.weight, Proxy):
        return _record(run_call, call)
    check_tensors(call)
    counter = call.num_batches_tracked
    if counter is not None and counter.dtype != torch.int64:
        # Casting a model may have cast its counter.
        whole = counter.detach().to(torch.int64)
        result = run_call(call._replace(num_batches_tracked=whole), attach)
        counter.detach().add_((whole - counter.detach().to(torch.int64)).to(counter.dtype))
        return result
    if not _may_mix(call):
        call = _with_common_type(call)
    return (_run_any if call.slopes is None else _run_prelu)(call, attach)


def _run_any(call: Call, attach: Attach = attach_own) -> Any:
    if is_dynamo_compiling():
        result = run_compiled(call) if has_operator(call) else decompose(call)
        return result if call.out is None else call.out.copy_(result)
    if call.running_mean is not None and call.settings.training and is_repeat(call.running_mean):
        call = _with_spare_statistics(call)
    result, intercepted = None, is_intercepted()
    if same_route(not intercepted, "engine"):
        with without_dispatch_modes() if intercepted else contextlib.nullcontext():
            result = _run_engine(call, attach)
            if result is None and _may_mix(call):
                call = _with_common_type(call)
                result = _run_engine(call, attach)
            if result is None and (expanded := _with_whole_modulation(call)) is not None:
                result = _run_engine(expanded, attach)
    if result is not None or attach is not attach_own:
        return result
    call = _with_common_type(call) if _may_mix(call) else call
    result = _run_namesake(call) if _has_own_functions(call) else decompose(call)
    return result if call.out is None else _write_out(call.out, result)


def _write_out(out: Tensor, y: Tensor) -> Tensor:
    matrix = base_of(out)
    if is_jit_tracing() and matrix is not out and (columns := _columns(out)) is not None:
        # The ONNX exporter that traces loses a write to a view.
        matrix[:, columns.start : columns.stop] = y
        return matrix[:, columns.start : columns.stop]
    return out.copy_(y)


def _run_engine(call: Call, attach: Attach) -> Any:
    inputs, operands = call[:INPUTS], call.named_operands()
    spec = spec_of(*call.settings)
    result = torch_forward(
        spec, is_grad_enabled(), *inputs, **operands, exchange=call.exchange, autocast=True
    )
    if type(result) is not tuple:
        return result
    return attach(result, inputs) if call.out is None else _attach_out(call, result)


def _with_spare_statistics(call: Call) -> Call:
    """A repeat updates copies, since selective checkpointing expects the same operators."""
    if not is_intercepted():
        return call.untracked()
    with without_dispatch_modes():
        spares = {name: getattr(call, name) for name in STATE}
        return call._replace(**{n: t if t is None else t.clone() for n, t in spares.items()})


def _with_whole_modulation(call: Call) -> Call | None:
    """The call with a scale, shift and gate of x's own shape and type, if that loses nothing."""
    x = call.x
    parts = {name: getattr(call, name) for name in ("scale", "shift", "gate")}
    parts = {name: part for name, part in parts.items() if part is not None}
    plain = all(type(part) in (Tensor, nn.Parameter) for part in (x, *parts.values()))
    if not (parts and plain and all(_fits(part, x) for part in parts.values())):
        return None
    shape = x.shape
    if call.settings.kind == "group":
        shape = (*shape[:2], *[1] * (x.dim() - 2))
        if any(torch.broadcast_shapes(part.shape, shape) != shape for part in parts.values()):
            return None
    return call._replace(**{name: part.to(x.dtype).expand(shape) for name, part in parts.items()})


def _fits(part: Tensor, x: Tensor) -> bool:
    return torch.promote_types(part.dtype, x.dtype) == x.dtype


def _has_own_functions(call: Call) -> bool:
    """Whether a parameter only knows PyTorch's norms by name, as per-sample gradients' do."""
    known = (Tensor.__torch_function__.__func__, nn.Parameter.__torch_function__)  # type: ignore[attr-defined]
    handlers = (getattr(p, "__torch_function__", None) for p in (call.weight, call.bias))
    return (
        call.settings.kind in ("group", "instance", "layer", "rms")
        and (call.settings.axis, call.settings.weight_offset) == (None, 0)
        and not call.settings.eps_is_floor
        and all(part is None for part in (call.mask, call.offsets, call.branch))
        and any(h is not None and getattr(h, "__func__", h) not in known for h in handlers)
    )


def _run_namesake(call: Call) -> Tensor:
    x, weight, bias = call[:3]
    kind, eps, _, size, training, momentum = call.settings[:6]
    if kind == "instance":
        running = (call.running_mean, call.running_var)
        z = F.instance_norm(x, *running, weight, bias, training, momentum, eps)
    elif kind == "rms":
        z = F.rms_norm(x, size, weight, eps)
    else:
        z = (F.group_norm if kind == "group" else F.layer_norm)(x, size, weight, bias, eps)
    return finish(call, z).to(z.dtype)


def run_sparse(call: Call, noise: float) -> Any:
    if isinstance(call.x, Proxy):
        return _record(run_sparse, call, noise)
    if noise and call.settings.training:
        call = _with_noise(call, noise)
    if call.out is None:
        return run_call(call)
    out = call.out
    check(call)
    if any(step == 0 and size > 1 for step, size in zip(out.stride(), out.shape, strict=True)):
        raise bad_value("out", "elements that do not overlap", f"the strides {list(out.stride())}")
    inputs = call[:4]
    if not is_grad_enabled():
        return _run_any(call)
    if is_dynamo_compiling():
        # Either may be `out`. The compiler drops a copy that it does not need.
        residual = None if call.residual is None else call.residual.clone()
        return _run_any(call._replace(x=call.x.clone(), residual=residual))
    if not any(tensor is not None and tensor.requires_grad for tensor in (*inputs, out)):
        return _run_any(call)

    matrix = base_of(out)
    if matrix.is_leaf and matrix.requires_grad:
        raise bad_value("out", "a tensor that autograd lets change", "a leaf that requires grad")
    # The backward pass needs the inputs as they are now, and all views share one version.
    x, weight, bias, residual = (
        tensor.clone() if tensor is not None and _shares_memory(tensor, matrix) else tensor
        for tensor in inputs
    )
    call = call._replace(x=x, weight=weight, bias=bias, residual=residual)
    if _columns(out) is None:
        return out.copy_(run_call(call._replace(out=None)))
    return _run_any(call)


def run_data(
    settings: tuple[Any, ...], inputs: tuple[Any, ...], summary: tuple[Any, ...], sync_stats: bool
) -> Any:
    x, training = inputs[0], settings[4]
    if isinstance(x, Proxy):
        return x.tracer.create_proxy(
            "call_function", run_data, (settings, inputs, summary, sync_stats), {}
        )
    first = recall_summary(x, summary, training)
    is_shared = training and sync_stats and is_distributed()
    if not (first or is_shared or is_dynamo_compiling()):
        result = run_directly(settings, inputs, dict(zip(SUMMARY, summary, strict=True)))
        if result is not None:
            return result
    if first and is_intercepted():
        # Selective checkpointing expects the operators of the update too.
        with without_dispatch_modes():
            summary = tuple(part.clone() for part in first)
    elif first:
        return run_call(describe(settings, inputs, {"summary": first}).having(training=False))
    call = describe(settings, inputs, {"summary": summary})
    if not is_shared:
        return run_call(call)
    check(call)
    increment = summary[0].new_empty(3, summary[0].numel())
    y = run_call(call._replace(increment=increment))
    if not first:
        distributed.all_reduce(increment)
    absorb(summary, increment, call.settings.momentum or 0.0)
    return y


def _record(function: Callable[..., Any], call: Call, *arguments: Any) -> Any:
    """Under `torch.fx`, the whole call is one node."""
    tracer = (call.x if isinstance(call.x, Proxy) else call.weight).tracer
    result: Any = tracer.create_proxy("call_function", function, (call, *arguments), {})
    return result if call.branch is None else (result[0], result[1])


def _run_prelu(call: Call, attach: Attach) -> Any:
    x, slopes = call.x, call.slopes
    channels = x.size(1) if x.dim() > 1 else 1
    # Dynamo of PyTorch 2.11 gets `in` wrong for a symbolic size.
    if slopes.numel() != 1 and slopes.numel() != channels:
        raise bad_value("slopes", f"{channels} values", slopes.numel())
    # PReLU's slopes run along axis 1, and the engine's along the weight.
    along_weight = call.settings.kind not in ("layer", "rms") or slopes.numel() == 1
    is_fused = along_weight or call.normalized_axes() == (1 - x.dim(),)
    first = call if is_fused else call._replace(slopes=None).having(activation=None)
    result = _run_any(first, attach)
    if result is None:
        return None
    y, *total = result if call.branch is not None else (result,)
    y = y if is_fused else prelu(y, slopes)
    device = y.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and y.dtype != torch.float64:
        y = y.to(torch.get_autocast_dtype(device))
    return (y, *total) if total else y


def _widens(kind: str, x: Tensor) -> bool:
    return x.dtype in HALVES and autocast_widens(kind, x.device.type)


def _may_mix(call: Call) -> bool:
    """Whether the GPU engine may read half tensors as they are, for a result in float32."""
    x = call.x
    return (
        x.is_cuda
        and not is_dynamo_compiling()
        and (x.dtype == torch.float32 or _widens(call.settings.kind, x))
    )


def _with_common_type(call: Call) -> Call:
    """Promotes x and what is added to it as `+` does, since autocast often leaves them unlike."""
    added = {name: getattr(call, name) for name in ("x", "residual", "branch")}
    added = {name: part for name, part in added.items() if part is not None}
    if not all(part.is_floating_point() for part in added.values()):
        return call
    is_wide = _widens(call.settings.kind, call.x)
    dtype = torch.float32 if is_wide else call.x.dtype
    for part in added.values():
        dtype = torch.promote_types(dtype, part.dtype)
    if is_wide and dtype == torch.float32 and getattr(call.branch, "dtype", None) == call.x.dtype:
        # Autocast widens only the norm, so the total stays half.
        return call
    return call._replace(**{n: part.to(dtype) for n, part in added.items() if part.dtype != dtype})


def _with_noise(call: Call, strength: float) -> Call:
    """Noise only changes one step's weight and bias, so autograd can carry it."""
    check(call._replace(residual=None))
    x = call.x
    # A recomputation draws too, so that the random operators after it repeat as well.
    fresh = torch.randn(
        2, x.size(1), device=x.device, dtype=torch.promote_types(x.dtype, torch.float32)
    )
    layer = call.weight if call.running_var is None else call.running_var
    if is_dynamo_compiling() and has_operator(call):
        draws = compiled_noise(x.detach(), None if layer is None else layer.detach(), fresh)
    else:
        draws = recall_noise(x, layer, fresh)
    gain, shift = strength * draws
    weight = 1 if call.weight is None else call.weight.flatten()
    bias = 0 if call.bias is None else call.bias.flatten()
    return call._replace(weight=weight * (1 + gain), bias=bias + weight * shift)


def _shares_memory(tensor: Tensor, matrix: Tensor) -> bool:
    if is_intercepted():
        return base_of(tensor) is matrix
    return tensor.untyped_storage() is matrix.untyped_storage()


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


def _attach_out(call: Call, finished: tuple[Any, ...]) -> Tensor:
    out, columns, matrix = call.out, _columns(call.out), base_of(call.out)
    assert columns is not None
    written: Tensor = NormalizeIntoColumns.apply(finished, *call[:4], matrix, columns)
    return written if matrix is out else written[:, columns.start : columns.stop]
