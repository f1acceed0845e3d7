"""What a model that saves memory calls as it runs."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from normkit._native import INPUTS, Record, torch_repeat
from normkit.torch._memory.graph import dropped_from, facts_of, held, source_of, sweep
from normkit.torch._memory.recipes import Kept, Recipe, Source
from normkit.torch._private import base_of, is_observed, saved_tensors, top_hooks


class _State(threading.local):
    is_on = False


state = _State()

_BIAS, _RESIDUAL, _BRANCH = map(INPUTS.index, ("bias", "residual", "branch"))


def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`method(*args, **kwargs)`, saving memory unless something else has a say in what is saved."""
    if is_observed() or not torch.is_grad_enabled() or top_hooks() is not None:
        return method(*args, **kwargs)
    for tensor in _tensors((*args, *kwargs.values())):
        facts_of(tensor)
    was_on, state.is_on = state.is_on, True
    try:
        result = method(*args, **kwargs)
    finally:
        state.is_on = was_on
    outputs = list(_tensors((result,)))
    for tensor in outputs:
        facts_of(tensor)
    sweep(outputs)
    return result


def _tensors(values: Any, depth: int = 3) -> Iterator[Tensor]:
    for value in values:
        if type(value) is Tensor:
            yield value
        elif depth and isinstance(value, (tuple, list, dict)):
            yield from _tensors(value.values() if isinstance(value, dict) else value, depth - 1)


def note_layer(result: Any, residual: Tensor | None) -> None:
    """What one of normkit's own layers calls, since no rewritten method may be around it."""
    if not (is_observed() or state.is_on):
        note_norm(result[0] if isinstance(result, tuple) else result, residual)


def note_norm(y: Any, residual: Tensor | None) -> None:
    """Gives a norm's output its recipe, from what its node has saved."""
    node: Any = y.grad_fn if type(y) is Tensor else None
    record = getattr(node, "record", None)
    if not isinstance(record, Record) or top_hooks() is not None:
        return
    sweep([y])
    facts = facts_of(y)
    if facts is None:
        return
    sources: list[Source | None] = []
    for saved in saved_tensors(node):
        tensor = saved.data
        sources.append(held(tensor, y) if isinstance(tensor, Tensor) else dropped_from(saved))
        if sources[-1] is None and tensor is not None:
            return
    if not sources:
        return
    sources += [None] * (_RESIDUAL + 1 - len(sources))
    if sources[_BIAS] is None and node.bias is not None:
        sources[_BIAS] = Kept(node.bias.detach().clone())
    if sources[_RESIDUAL] is None and residual is not None:
        sources[_RESIDUAL] = _already_held(residual) if residual.dtype == y.dtype else None
        if sources[_RESIDUAL] is None:
            return
    # After an add, the first source is the total.
    sources[_BRANCH : _BRANCH + 1] = [None] * (len(sources) > _BRANCH)
    recipe = Recipe(y, lambda _, *tensors: _repeat(record, tensors), sources)
    if not recipe.is_too_long():
        facts.adopt(node, recipe, own=True)


def _already_held(residual: Tensor) -> Source | None:
    """Keeping a residual only so as to drop the output would save nothing."""
    facts = facts_of(base_of(residual))
    is_saved = facts is not None and facts.saved() is not None
    return source_of(residual) or (Kept(residual) if is_saved else None)


def _repeat(record: Record, tensors: tuple[Any, ...]) -> Tensor:
    y: Tensor | None = torch_repeat(record, tensors)
    if y is None:
        raise RuntimeError("normkit cannot read the tensors that its forward pass saved")
    return y
