"""The backward pass of a call that the engine has already run.

The forward pass comes first because it may decline, which an autograd function cannot.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from normkit._native import Record, is_intercepted, torch_backward, torch_repeat
from normkit.torch._decomposition import decompose
from normkit.torch._description import DIFFERENTIABLE, Call, Settings
from normkit.torch._exchange import resident
from normkit.torch._memory import recording
from normkit.torch._private import bare_apply, keeps_graph, without_dispatch_modes

_Gradients = tuple[Tensor | None, ...]
_BRANCH, _GATE = map(Call._fields.index, ("branch", "gate"))


class Normalize(Function):
    """Takes the finished pass, and then the engine's inputs, which may stop short.

    The pass is a tuple of the output and the record, so that the output is no input to autograd.
    It saves a copy of whatever PyTorch's own operators would leave the caller free to change.
    """

    @staticmethod
    def forward(ctx: Any, finished: Any, *inputs: Any) -> Any:
        y, record = finished
        x, weight, bias, residual, *more = inputs
        ctx.record, ctx.bias = record, bias
        if not (x.requires_grad or ctx.needs_input_grad[2] or ctx.needs_input_grad[3]):
            x, weight = x.clone(), None if weight is None else weight.clone()
        ctx.save_for_backward(
            x,
            weight,
            None,  # The record has the bias.
            residual if residual is not None and record.needs_residual else None,
            *more,
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> _Gradients:
        return None, *_gradients(ctx, ctx.saved_tensors, dy, ctx.needs_input_grad[1:])


class NormalizePlainly(Function):
    """`Normalize` for the commonest call: x needs a gradient, and has only a weight and a bias.

    A small step spends most of its time in Python, so this does the least that it can.
    """

    @staticmethod
    def forward(ctx: Any, finished: Any, x: Tensor, weight: Any, bias: Any) -> Any:
        y, ctx.record = finished
        ctx.bias = bias
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> _Gradients:
        wanted = ctx.needs_input_grad[1:]
        if is_grad_enabled() or is_intercepted():
            return None, *_gradients(ctx, ctx.saved_tensors, dy, wanted)
        tensors = ctx.saved_tensors
        gradients = torch_backward(ctx.record, (*tensors, ctx.bias), dy, wanted)
        if gradients is None:
            gradients = _gradients(ctx, tensors, dy, wanted)
        elif not keeps_graph():
            ctx.record = ctx.bias = None
        return None, *gradients


class AddAndNormalize(Function):
    """The pass also has the total, which is a second output and the x of the backward pass."""

    @staticmethod
    def forward(ctx: Any, finished: Any, *inputs: Any) -> Any:
        y, record, total = finished
        _, weight, bias, residual, slopes, scale, shift, branch, gate = inputs[:DIFFERENTIABLE]
        wanted = ctx.needs_input_grad[1:]
        ctx.record, ctx.bias, kept = record, bias, total
        ctx.set_materialize_grads(False)
        if not (wanted[0] or wanted[_BRANCH] or wanted[_GATE]):
            ctx.mark_non_differentiable(total)
            kept = total if wanted[1] or wanted[2] else total.clone()
        ctx.save_for_backward(
            kept,
            weight,
            None,  # The record has the bias.
            residual if record.needs_residual else None,
            *(slopes, scale, shift, branch if wanted[_GATE] else None, gate),
        )
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> _Gradients:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if dy is not None:
            return None, *_gradients(ctx, tensors, dy, wanted, dtotal)
        found: list[Tensor | None] = [None] * len(wanted)
        if dtotal is not None:
            terms = (wanted[0], wanted[_BRANCH], wanted[_GATE])
            found[0], found[_BRANCH], found[_GATE] = add_gradients(
                dtotal, tensors[_BRANCH], tensors[_GATE], terms
            )
        return None, *found


class NormalizeIntoColumns(Function):
    """Takes a matrix and the columns of it that the pass wrote, after the first four inputs.

    It stands for a change to the whole matrix. PyTorch's way with a changed view would copy the
    matrix's gradient, and then the columns'.
    """

    @staticmethod
    def forward(ctx: Any, finished: Any, *inputs: Any) -> Tensor:
        matrix: Tensor = inputs[4]
        columns: range = inputs[5]
        Normalize.forward(ctx, finished, *inputs[:4])
        # The columns whose gradient anything upstream reads, or None if that is not known.
        upstream = getattr(matrix.grad_fn, "read", None) if matrix.requires_grad else frozenset()
        ctx.hides_nothing = upstream is not None and upstream.isdisjoint(columns)
        ctx.read = None if upstream is None else upstream.union(columns)
        ctx.columns = slice(columns.start, columns.stop)
        ctx.mark_dirty(matrix)
        return matrix

    @staticmethod
    def backward(ctx: Any, dmatrix: Tensor) -> _Gradients:
        dy = dmatrix[:, ctx.columns]
        gradients = _gradients(ctx, ctx.saved_tensors, dy, ctx.needs_input_grad[1:5])
        if not ctx.needs_input_grad[5]:
            return None, *gradients, None, None
        if not ctx.hides_nothing:
            dmatrix = dmatrix.clone()
            dmatrix[:, ctx.columns] = 0
        return None, *gradients, dmatrix, None


_normalize, _add_and_normalize = bare_apply(Normalize), bare_apply(AddAndNormalize)
_normalize_plainly = bare_apply(NormalizePlainly)


def attach(finished: tuple[Any, ...], inputs: tuple[Any, ...]) -> Any:
    """Gives a finished pass its node in the graph, if it has a record."""
    is_recording = recording.state.is_on
    if len(finished) == 2:
        if len(inputs) == 5 and not is_recording:
            x, weight, bias, residual, slopes = inputs
            if residual is None and slopes is None and x.requires_grad:
                return _normalize_plainly(finished, x, weight, bias)
        result = y = _normalize(finished, *inputs)
    elif finished[1] is None:
        return finished[0], finished[2]
    else:
        result = y, _ = _add_and_normalize(finished, *inputs)
    if is_recording:
        recording.note_norm(y, inputs[3])
    return result


def _gradients(
    ctx: Any, tensors: tuple[Any, ...], dy: Any, wanted: tuple[bool, ...], dtotal: Any = None
) -> _Gradients:
    record, bias = ctx.record, ctx.bias
    if not keeps_graph():
        # The node lasts as long as the loss does, and a record may hold a bit for each value.
        ctx.record = ctx.bias = None
    if bias is not None:
        tensors = (tensors[0], tensors[1], bias, *tensors[3:])
    if not (is_grad_enabled() or is_intercepted()):
        gradients = torch_backward(record, tensors, dy, wanted, dtotal)
        if gradients is not None:
            return gradients
    found = _differentiate(record, Call(*tensors), bias, dy, dtotal, wanted)
    return found[: len(wanted)] + (None,) * (len(wanted) - DIFFERENTIABLE)


def _differentiate(
    record: Record, saved: Call, bias: Any, dy: Tensor, dtotal: Any, wanted: tuple[bool, ...]
) -> _Gradients:
    """The gradients through the decomposition, so that they have gradients of their own."""
    create_graph = is_grad_enabled()
    wanted = (*wanted, *[False] * DIFFERENTIABLE)[:DIFFERENTIABLE]
    with torch.enable_grad():
        call = _as_it_ran(saved._replace(branch=None, gate=None), record)
        if bias is not None:
            call = call._replace(bias=_first_bias(record, saved) + (bias - bias.detach()))
        # Under autocast, the engine may have written float32 from a half x.
        call = call._replace(x=call.x.to(dy.dtype))
        slopes = _constant_slopes(record, saved, dy.dtype)
        if slopes is not None:
            # A slope of 0 stops even an infinite gradient.
            dy = torch.where(slopes == 0, 0.0, dy) * slopes
            call = call.having(activation=None)
        if wanted[3] and call.residual is None:
            call = call._replace(residual=torch.zeros_like(call.x, requires_grad=True))
        of_total = wanted[0] or wanted[_BRANCH] or wanted[_GATE]
        found = differentiate(call, dy, (of_total, *wanted[1:_BRANCH]), create_graph)
    dx = found[0] + dtotal if of_total and dtotal is not None else found[0]
    terms = (wanted[0], wanted[_BRANCH], wanted[_GATE])
    dx, dbranch, dgate = add_gradients(dx, saved.branch, saved.gate, terms)
    return dx, *found[1:], dbranch, dgate


def add_gradients(dtotal: Any, branch: Any, gate: Any, wanted: tuple[bool, ...]) -> _Gradients:
    """Those of `x + gate * branch`. Autograd sums and casts each as its tensor needs."""
    return (
        dtotal if wanted[0] else None,
        (dtotal if gate is None else dtotal * gate) if wanted[1] else None,
        dtotal.to(torch.promote_types(dtotal.dtype, torch.float32)) * branch if wanted[2] else None,
    )


def differentiate(call: Call, dy: Tensor, wanted: tuple[bool, ...], create_graph: bool) -> Any:
    """The gradients of the decomposition for the call's first inputs."""
    # Aliases keep the inputs apart when one was computed from another, or is another.
    inputs = [t.view_as(t) if flag else t for t, flag in zip(call, wanted, strict=False)]
    sources = [tensor for tensor, flag in zip(inputs, wanted, strict=True) if flag]
    if not sources:
        return [None] * len(wanted)
    y = decompose(Call(*inputs, *call[len(wanted) :]))
    found = iter(torch.autograd.grad(y, sources, dy, create_graph=create_graph))
    return [next(found) if flag else None for flag in wanted]


def _first_bias(record: Record, saved: Call) -> Any:
    """The bias as the forward pass read it, wherever the backward pass depends on that."""
    kept, bias = record.kept_bias(), saved.bias.detach()
    table, span = record.resident_statistics(), record.resident_bias()
    if table is not None and span is not None:
        real = torch.promote_types(saved.x.dtype, torch.float32)
        return table[0][slice(*span)].view(real).to(bias.dtype).view(bias.shape)
    return bias if kept is None else bias.new_tensor(kept).view(bias.shape)


def _as_it_ran(call: Call, record: Record) -> Call:
    """The call with the statistics of its time, and with nothing to update."""
    spec = record.spec
    size = spec.normalized_shape or spec.num_groups or spec.slot_dim
    rows = (spec.axis, spec.weight_offset, spec.eps_is_floor)
    settings = Settings(spec.kind, spec.eps, spec.activation, size, spec.training, None, *rows)
    call = call._replace(settings=settings, exchange=record.exchange)
    if spec.training and spec.kind != "data":
        return call
    mean, variance = _statistics(record, call.x)
    if spec.kind == "data":
        frozen = call.having(training=False, momentum=spec.momentum)
        return frozen._replace(summary=(torch.ones_like(mean), mean, variance))
    return call._replace(running_mean=mean, running_var=variance)


def _statistics(record: Record, x: Tensor) -> tuple[Tensor, Tensor]:
    """The means and variances that the forward pass normalised by."""
    table = record.resident_statistics()
    if table is None:
        mean, variance = x.new_tensor(record.statistics(), dtype=torch.float64)
        return mean, variance
    memory, count = table
    moments = resident((memory, 4 * count, x.dtype == torch.float64))
    _, high, low, variance = moments.view(-1, 4).double().T
    return high + low, variance


def _constant_slopes(record: Record, saved: Call, dtype: torch.dtype) -> Tensor | None:
    """The slopes of an activation made of straight pieces, on the side that the engine took."""
    family, setting, _ = record.spec.activation or ("", 0.0, 0.0)
    if family not in ("relu", "clamped_relu", "leaky_relu"):
        return None
    with without_dispatch_modes(), torch.no_grad():
        if record.had_residual:
            # Only the signs were kept. They are the residual's gradient when the output's is 1.
            wanted, ones = (False, False, False, True), torch.ones_like(saved.x, dtype=dtype)
            found = torch_backward(record, saved[:11], ones, wanted, None, True)
            slopes: Tensor | None = None if found is None else found[3]
            if slopes is not None and slopes.dtype != dtype and family == "leaky_relu":
                # A half residual's gradient has the slope rounded.
                slopes = torch.where(slopes == setting, setting, slopes.to(dtype))
        elif family == "leaky_relu":
            return None
        else:
            y = torch_repeat(record, saved._replace(branch=None)[:11])
            limit = setting if family == "clamped_relu" else torch.nan
            slopes = None if y is None else (~((y <= 0) | (y >= limit))).to(y.dtype)
    if slopes is None:
        raise RuntimeError("normkit cannot read the tensors that its forward pass saved")
    return slopes
