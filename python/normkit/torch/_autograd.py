"""The backward pass of a call that the engine has already run.

The forward pass comes first because it may decline, which an autograd function cannot.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils._python_dispatch import _disable_current_modes

from normkit._call import Call, Fields
from normkit._native import Record, torch_backward
from normkit.torch._decomposition import decompose
from normkit.torch._exchange import resident

_Gradients = tuple[Tensor | None, ...]


class Normalize(Function):
    """Takes x, the weight, the bias, the residual, the slopes and the finished call.

    That is a tuple of the call, its output and its record, so the output is no input to autograd.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        fields, y, record = inputs[5]
        x, weight, bias, residual, slopes, mask, offsets = fields[:7]
        ctx.record = record, fields[7:], residual is not None
        if residual is not None and not record.needs_residual:
            residual = None
        ctx.save_for_backward(x, weight, bias, residual, slopes, mask, offsets)
        result: Tensor = y
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> _Gradients:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[:5]
        gradients = torch_backward(ctx.record[0], tensors, dy, wanted)
        return *(gradients or _differentiate(ctx, tensors, dy, wanted)), None


class NormalizeIntoColumns(Function):
    """Also takes a matrix, and the columns of it that the call wrote.

    It stands for a change to the whole matrix. PyTorch's way with a changed view would copy the
    matrix's gradient, and then the columns'.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        matrix: Tensor = inputs[6]
        columns: range = inputs[7]
        Normalize.forward(ctx, *inputs)
        # The columns whose gradient anything upstream reads, or None if that is not known.
        upstream = getattr(matrix.grad_fn, "read", None) if matrix.requires_grad else frozenset()
        ctx.hides_nothing = upstream is not None and upstream.isdisjoint(columns)
        ctx.read = None if upstream is None else upstream.union(columns)
        ctx.columns = slice(columns.start, columns.stop)
        ctx.mark_dirty(matrix)
        return matrix

    @staticmethod
    def backward(ctx: Any, dmatrix: Tensor) -> _Gradients:
        gradients = list(Normalize.backward(ctx, dmatrix[:, ctx.columns]))
        if not ctx.needs_input_grad[6]:
            return *gradients, None, None
        if not ctx.hides_nothing:
            dmatrix = dmatrix.clone()
            dmatrix[:, ctx.columns] = 0
        return *gradients, dmatrix, None


def _differentiate(
    ctx: Any, tensors: tuple[Any, ...], dy: Tensor, wanted: tuple[bool, ...]
) -> _Gradients:
    """The gradients through the decomposition, so that they have gradients of their own."""
    create_graph, (record, settings, had_residual) = torch.is_grad_enabled(), ctx.record
    with torch.enable_grad():
        # Aliases keep the inputs apart when one was computed from another, or is another.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors[:5]]
        fields: Fields = (*inputs, *tensors[5:], *settings)
        call = _as_it_ran(Call(*fields), record)
        if had_residual and call.residual is None:
            # Only the signs were kept. They fix the activation's slopes, which leaves a sum.
            if call.activation is not None:
                dy = dy * _activation_slopes(record, tensors)
            inputs[3] = torch.zeros_like(call.x, requires_grad=True)
            call = call._replace(residual=inputs[3], activation=None)
        sources: Any = [tensor for tensor, flag in zip(inputs, wanted, strict=True) if flag]
        if not sources:
            return (None,) * 5
        found = iter(torch.autograd.grad(decompose(call), sources, dy, create_graph=create_graph))
    return tuple(next(found) if flag else None for flag in wanted)


def _as_it_ran(call: Call, record: Record) -> Call:
    """The call with the statistics of its time, and with nothing to update."""
    if call.training and call.kind != "data":
        return call._replace(running_mean=None, running_var=None, counter=None)
    mean, variance = _statistics(record, call.x)
    summary = torch.ones_like(mean), mean, variance
    frozen = call._replace(training=False, increment=None, summary=summary)
    return frozen._replace(running_mean=mean, running_var=variance)


def _statistics(record: Record, x: Tensor) -> tuple[Tensor, Tensor]:
    """The means and variances that the forward pass normalised by."""
    table = record.resident_statistics()
    if table is None:
        mean, variance = x.new_tensor(record.statistics(), dtype=torch.float64)
        return mean, variance
    memory, count = table
    _, high, low, variance = resident((memory, 4 * count, x.dtype == torch.float64)).double().T
    return high + low, variance


def _activation_slopes(record: Record, tensors: tuple[Any, ...]) -> Tensor:
    """The residual's gradient when the output's is 1."""
    only_residual = (False, False, False, True, False)
    with _disable_current_modes():
        gradients = torch_backward(
            record, tensors, torch.ones_like(tensors[0]), only_residual, True
        )
    if gradients is None:
        raise RuntimeError("normkit cannot read the tensors that its forward pass saved")
    slopes: Tensor = gradients[3]
    return slopes
