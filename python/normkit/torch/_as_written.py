"""The nodes of a converted model's call, which leave the model as free as its own code did.

It may change in place whatever its own operators would not have saved. And it may hook a sum, or
differentiate by one, so the norm after a sum must descend from it.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd import Function

from normkit.torch._autograd import add_gradients, attach
from normkit.torch._private import bare_apply


class Add(Function):
    """Takes the finished total in a tuple, and then x, the branch and the gate."""

    @staticmethod
    def forward(ctx: Any, finished: Any, x: Tensor, branch: Tensor, gate: Any) -> Any:
        if gate is not None:
            ctx.save_for_backward(
                branch if gate.requires_grad else None, gate if branch.requires_grad else None
            )
        return finished[0]

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        branch, gate = ctx.saved_tensors or (None, None)
        return None, *add_gradients(dtotal, branch, gate, ctx.needs_input_grad[1:])


_add = bare_apply(Add)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def _attach(
    keeps_x: bool | None, keeps_weight: bool, finished: tuple[Any, ...], inputs: tuple[Any, ...]
) -> Any:
    """`keeps_x`: whether the model's own code saves x. `None` is only if x has a gradient."""
    y, record, *total = finished
    if record is None:
        return y, *total
    x, weight, bias, residual, slopes, *more = inputs
    if more:
        scale, shift, branch, gate = more[:4]
        if total:
            is_recorded = x.requires_grad or branch.requires_grad
            is_recorded = is_recorded or (gate is not None and gate.requires_grad)
            x = total[0] = _add(total, x, branch, gate) if is_recorded else total[0]
        if gate is not None:
            gate = gate.detach() if branch.requires_grad else gate.detach().clone()
        is_plain = scale is None and shift is None and gate is None
        more = [] if is_plain else [_copy(scale), _copy(shift), None, gate]
    if not (keeps_x or (keeps_x is None and x.requires_grad)):
        x = x.clone()
    if not keeps_weight:
        weight = _copy(weight)
    if residual is not None and record.needs_residual:
        residual = residual.clone()
    y = attach((y, record), (x, weight, bias, residual, slopes, *more))
    return (y, *total) if total else y


# The native module finds each by its name. One of PyTorch's operators saves x and the weight.
as_operator = partial(_attach, True, True)
# Arithmetic, by when it saves x. What it saves of the weight may be a cast, a sum or a product.
always, with_gradient, never = (partial(_attach, keeps_x, False) for keeps_x in (True, None, False))
