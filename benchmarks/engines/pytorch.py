"""PyTorch, eager and compiled."""

import torch

from .. import formulas
from ..inputs import Inputs
from .base import Runner, python_runner


def torch_runner(forward: formulas.Forward, data: Inputs) -> Runner:
    """Runs `forward()` and, for a step, the backward pass to all of `data`'s gradients."""
    outputs = ["y", "total"] if data.case.added else ["y"]
    if not data.case.training:
        return python_runner(
            forward, lambda y: dict(zip(outputs, y if data.case.added else [y], strict=True))
        )
    names, leaves = zip(*data.differentiable.items(), strict=True)

    def step() -> tuple[torch.Tensor, ...]:
        y = forward()
        return y, *torch.autograd.grad(y, leaves, data.dy)

    def step_after_add() -> tuple[torch.Tensor, ...]:
        both = forward()
        return *both, *torch.autograd.grad(both, leaves, (data.dy, data.dtotal))

    return python_runner(
        step_after_add if data.case.added else step,
        lambda values: dict(zip([*outputs, *names], values, strict=True)),
    )


def eager(data: Inputs) -> Runner:
    return torch_runner(formulas.usual(data), data)


def rewritten(data: Inputs) -> Runner | None:
    forward = formulas.rewritten(data)
    return forward and torch_runner(forward, data)


def compiled(data: Inputs) -> Runner:
    # Each case gets code for its exact shape, behind no other case's guards.
    torch.compiler.reset()
    forward = formulas.usual(data)
    return torch_runner(torch.compile(lambda: forward(), dynamic=False, fullgraph=True), data)
