"""Making a forward pass that checkpointing recomputes repeat the first.

The first pass leaves a log with whatever will recompute it: a checkpoint's own state, or the node
of an autograd function. A call is a repeat only while that very object is recomputing, and the log
goes when that object's saved tensors do.
"""

import sys
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointFunction

from normkit._native import is_intercepted, may_repeat
from normkit.torch._private import (
    backward_id,
    checkpoint_of,
    has_forward_gradients,
    keeps_graph,
    pack_hooks,
    running_node,
    top_hooks,
    without_dispatch_modes,
)

_LOG, _PASS = "normkit_log", "normkit_pass"


class _Entry(NamedTuple):
    """What one call used, and a few of its input's values to know it by."""

    used: tuple[Tensor, ...]
    sample: Tensor | None


class _Log:
    """The calls of one region's first pass.

    PyTorch's checkpoints repeat them in order. Any other function may take its own order, as a
    reversible block does, so there a call is found by its layer and then by its input.
    """

    def __init__(self, ordered: bool, compiled: bool = False) -> None:
        self.ordered, self.compiled = ordered, compiled
        self.entries: defaultdict[Hashable, list[Any]] = defaultdict(list)
        self.backward: _Pass | None = None


class _Pass:
    """One run through a region. A repeat knows how far it has come."""

    def __init__(self, log: _Log, repeats: bool, outer_hooks: int = 0) -> None:
        self.entries, self.ordered, self.compiled = log.entries, log.ordered, log.compiled
        self.repeats, self.outer_hooks, self.backward_id = repeats, outer_hooks, backward_id()
        self.taken: Counter[Hashable] = Counter()

    def next(self, key: Hashable) -> Any:
        entries, index = self.entries.get(key, ()), self.taken[key]
        self.taken[key] += 1
        return entries[index] if index < len(entries) else None


def same_route(fused: bool, chooser: str = "caller") -> bool:
    """`fused` or, in a recomputation, what it was in the first pass, or False if that never asked.

    A non-reentrant checkpoint needs both passes to save the same tensors.
    """
    if is_dynamo_compiling() or (hooks := top_hooks()) is None or not torch.is_grad_enabled():
        return fused
    current = _hooked_pass(hooks[0])
    if current is None:
        return fused
    if current.repeats:
        return bool(current.next(chooser))
    current.entries[chooser].append(fused)
    return fused


def is_repeat(running_mean: Tensor) -> bool:
    """Whether these running statistics have seen this batch already. Both passes must ask."""
    if is_dynamo_compiling() or not may_repeat():
        return False
    repeat, first_passes = _passes()
    key = "statistics", _address(running_mean)
    for first in first_passes:
        first.entries[key] = []
    if repeat is not None and (repeat.ordered or key in repeat.entries):
        return True
    if backward_id() == -1:
        if not any(first.ordered for first in first_passes):
            _leave_unclaimed(running_mean)
        return False
    # A pipeline runs the first pass in one autograd function, and repeats it in another.
    is_in_hook = top_hooks() is None and not _is_in_function()
    return id(running_mean) in _UNCLAIMED and torch.is_grad_enabled() and not is_in_hook


def recall_summary(
    x: Any, summary: tuple[Tensor, ...], training: bool, site: int = 0
) -> tuple[Tensor, ...] | None:
    """In a recomputation, the summary that DataNorm first used. Otherwise `None`.

    `site` numbers a call in a compiled graph, which recomputes in an order of its own.
    """
    return _recall("DataNorm", "summary", x, summary[0], summary, training, site)


def recall_noise(x: Tensor, layer: Tensor | None, fresh: Tensor) -> Tensor:
    """`fresh`, or the first pass's draws. `layer` is any tensor that the layer owns."""
    draws = _recall("A noisy BatchNorm", "noise", x, layer, (fresh,), True, 0)
    return fresh if draws is None else draws[0]


# The layers, by the `id` of a tensor of theirs, that have trained outside PyTorch's checkpoints
# with no graph kept. Nothing says who may recompute that. A noisy one lists a few recent draws.
_UNCLAIMED: dict[int, deque[Tensor]] = {}


def _recall(
    name: str, what: str, x: Any, layer: Any, fresh: tuple[Tensor, ...], training: bool, site: int
) -> tuple[Tensor, ...] | None:
    if is_dynamo_compiling():
        return None
    if not may_repeat():
        if training and not (site or torch.is_grad_enabled()) and isinstance(layer, Tensor):
            _watch_unclaimed(name, what, layer, fresh[0])
        return None
    if not all(isinstance(tensor, Tensor) for tensor in (x, *fresh)):
        return None
    repeat, first_passes = _passes(site)
    address = _address(layer)

    def key(region: _Pass) -> Hashable:
        return what if region.ordered else (what, site if region.compiled else address)

    with without_dispatch_modes(), torch.no_grad():
        entry, found = None, None
        if repeat is not None and (repeat.ordered or key(repeat) in repeat.entries):
            candidates = repeat.entries[key(repeat)]
            found = repeat.next(what) if repeat.ordered else _match(candidates, what, x, fresh)
            if found is None:
                raise _lost(name, what, "the first pass has no one call that matches it")
        if first_passes:
            sample = None if all(first.ordered for first in first_passes) else _sample(x)
            used = tuple(part.clone() for part in fresh) if found is None else found.used
            entry = _Entry(used, sample)
        for first in first_passes:
            first.entries[key(first)].append(entry)
    if found is not None:
        return tuple(found.used)
    if (
        training
        and layer is not None
        and not site
        and not any(first.ordered for first in first_passes)
    ):
        _watch_unclaimed(name, what, layer, fresh[0])
    return None


def _leave_unclaimed(layer: Tensor) -> deque[Tensor]:
    if id(layer) not in _UNCLAIMED:
        _UNCLAIMED[id(layer)] = deque(maxlen=64)
        weakref.finalize(layer, _UNCLAIMED.pop, id(layer), None)
    return _UNCLAIMED[id(layer)]


def _watch_unclaimed(name: str, what: str, layer: Tensor, fresh: Tensor) -> None:
    """Refuses a call in a backward pass that may repeat one whose graph was not kept."""
    if backward_id() == -1:
        draws = _leave_unclaimed(layer)
        if what == "noise" and not is_intercepted():
            draws.append(fresh[:, :1].clone())
    elif torch.is_grad_enabled() and id(layer) in _UNCLAIMED:
        # A generator that was restored has drawn the same again.
        restored = any(earlier.equal(fresh[:, :1]) for earlier in _UNCLAIMED[id(layer)])
        if not restored:
            raise _lost(name, what, "an earlier call ran in no checkpoint that recomputes it")


def _lost(name: str, what: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is being recomputed, but the {what} that it first used is not known: {reason}."
        " Checkpoint it with torch.utils.checkpoint, and make the same calls both times"
    )


def _match(entries: list[_Entry], what: str, x: Tensor, fresh: tuple[Tensor, ...]) -> _Entry | None:
    """The one call of a layer that this call repeats."""
    if len(entries) == 1:
        return entries[0]
    # A generator that was restored has drawn the same again.
    drawn = [entry for entry in entries if what == "noise" and entry.used[0].equal(fresh[0])]
    sample = _sample(x)
    distances = [_distance(entry.sample, sample) for entry in entries]
    # An inverse gives the input back only to within rounding.
    limit = min(100 * min(distances), 0.5)
    alike = drawn or [e for e, far in zip(entries, distances, strict=True) if far <= limit]
    is_one = all(all(map(torch.equal, entry.used, alike[0].used)) for entry in alike)
    return alike[0] if alike and is_one else None


def _sample(x: Tensor) -> Tensor:
    """Up to 64 values from all over `x`."""
    count = min(x.numel(), 64)
    places = torch.arange(count, device=x.device) * (x.numel() - 1) // max(count - 1, 1)
    return x.detach().take(places).float().nan_to_num(0.0, 0.0, 0.0)


def _distance(first: Tensor | None, second: Tensor) -> float:
    """From 0 to 1, where a difference of rounding is about 0."""
    if first is None or first.shape != second.shape or first.device != second.device:
        return 1.0
    return max(float((first - second).norm() / (first.norm() + second.norm() + 1e-30)), 1e-7)


def _address(tensor: Any) -> int:
    return tensor.data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) else id(tensor)


def _passes(site: int = 0) -> tuple[_Pass | None, list[_Pass]]:
    """The innermost repeat around this call, and the first passes within that."""
    log = getattr(running_node(), _LOG, None)
    repeat = None if log is None else log.backward
    if repeat is not None and repeat.backward_id != backward_id():
        repeat = None
    hooks, first_passes = pack_hooks(), []
    for hook in hooks if repeat is None else hooks[: len(hooks) - repeat.outer_hooks]:
        current = _hooked_pass(hook)
        if current is not None and current.repeats:
            repeat = current
            break
        first_passes += [] if current is None else [current]
    if not (has_forward_gradients() or torch.is_inference_mode_enabled()):
        first_passes += _function_passes(site)
    return repeat, first_passes


def _hooked_pass(pack_hook: Any) -> _Pass | None:
    """The pass of the non-reentrant checkpoint that set this hook, which is new for each pass."""
    current: _Pass | None = getattr(pack_hook, _PASS, None)
    if current is None and (checkpoint := checkpoint_of(pack_hook)) is not None:
        state, repeats = checkpoint
        current = _Pass(vars(state).setdefault(_LOG, _Log(ordered=True)), repeats)
        setattr(pack_hook, _PASS, current)
    return current


def _function_passes(site: int) -> Iterator[_Pass]:
    """The autograd functions whose `forward` is running. Only its arguments hold their nodes."""
    for node in _nodes("forward"):
        compiled = type(node).__name__ == "CompiledFunctionBackward"
        if site or not compiled:
            yield _Pass(getattr(node, _LOG, None) or _attach_log(node, compiled), False)


def _is_in_function() -> bool:
    return next(_nodes("backward"), None) is not None


def _nodes(method: str) -> Iterator[Any]:
    frame: FrameType | None = sys._getframe()
    # Beyond the engine's entry lies the code that began this backward pass.
    while frame is not None and frame.f_globals is not vars(torch.autograd.graph):
        code = frame.f_code
        if code.co_name == method and code.co_argcount:
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, FunctionCtx):
                yield node
        frame = frame.f_back


def _attach_log(node: Any, compiled: bool) -> _Log:
    log = _Log(type(node).__name__ == f"{CheckpointFunction.__name__}Backward", compiled)

    def begin(_: Any) -> None:
        log.backward = _Pass(log, True, len(pack_hooks()))

    def end(*_: Any) -> None:
        log.backward = None
        if not keeps_graph():
            log.entries.clear()

    node.register_prehook(begin)
    node.register_hook(end)
    setattr(node, _LOG, log)
    return log
