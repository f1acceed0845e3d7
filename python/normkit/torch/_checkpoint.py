"""Making a forward pass that activation checkpointing recomputes repeat the original."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils import checkpoint

T = TypeVar("T")

_graph_task = torch._C._current_graph_task_id


def is_recomputing() -> bool:
    """Whether this forward pass runs within a backward pass."""
    return _graph_task() != -1


class _Log:
    """What the calls in one checkpointed region used, in order. The region owns it."""

    def __init__(self) -> None:
        self.entries: list[tuple[Hashable, Any]] = []
        self.sites: dict[int | None, Any] = {}
        self.replayed: Counter[int] = Counter()

    def replay(self, key: Hashable) -> Any:
        index = self.replayed[_graph_task()]
        self.replayed[_graph_task()] += 1
        if index >= len(self.entries) or self.entries[index][0] != key:
            return None
        return self.entries[index][1]


def recall_summary(summary: tuple[Tensor, ...], site: int | None = None) -> tuple[Tensor, ...]:
    """DataNorm's summary or, in a recomputation, the one that the original call used.

    `site` numbers a call in a compiled graph, which recomputes in an order of its own.
    """
    used = _remember("summary", summary, lambda parts: tuple(part.clone() for part in parts), site)
    if used is None:
        raise RuntimeError(
            "DataNorm is being recomputed, but the summary that it first used was not recorded:"
            " checkpoint it with torch.utils.checkpoint, and make the same calls both times"
        )
    return used


def recall_noise(fresh: Tensor) -> Tensor:
    draws = _remember("noise", fresh, lambda draws: draws, None)
    return fresh if draws is None else draws


def _remember(key: Hashable, value: T, snapshot: Callable[[T], T], site: int | None) -> T | None:
    """`value` or, in a recomputation, what it was in the original call; `None` if that is lost."""
    if torch.compiler.is_dynamo_compiling() or not _may_be_checkpointed():
        return value
    recording, graphs, found = [], [], None
    for region, is_replay in _enclosing_regions():
        log = vars(region).setdefault("_normkit_log", _Log())
        is_graph = type(region).__name__ == "CompiledFunctionBackward"
        if is_replay:
            found = log.sites.get(site) if is_graph else log.replay(key)
            if found is None:
                return None
            break
        if is_graph:
            graphs += [] if site is None else [log]
        elif log not in recording:
            recording.append(log)
    if found is None:
        if not (recording or graphs):
            return value
        entry = snapshot(value)
    else:
        entry = value = found
    for log in recording:
        log.entries.append((key, entry))
    for log in graphs:
        log.sites[site] = entry
    return value


def _may_be_checkpointed() -> bool:
    # Forward-mode gradients are off within an autograd function's forward, and in inference mode.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return in_function or hooked or is_recomputing()


def _enclosing_regions() -> Iterator[tuple[object, bool]]:
    """The regions around this call from the inside out, and whether each is being recomputed.

    PyTorch has no interface for this, so they are read from the stack. A reentrant checkpoint,
    whoever wrote it, is an autograd function; the other kind is a `_CheckpointFrame`.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("forward", "backward") and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx):
                yield context, code.co_name == "backward"
        elif frame.f_globals is vars(checkpoint):
            values = list(frame.f_locals.values())
            if code.co_name != "unpack_hook":
                generators = filter(inspect.isgenerator, values)
                values = [v for g in generators for v in inspect.getgeneratorlocals(g).values()]
            for region in values:
                if isinstance(region, checkpoint._CheckpointFrame):
                    yield region, code.co_name == "unpack_hook"
        frame = frame.f_back
