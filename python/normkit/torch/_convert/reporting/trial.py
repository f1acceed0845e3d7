"""Running a model on an example, converted and not, without changing it."""

import contextlib
import copy
import functools
import itertools
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from normkit.torch._convert.model import revert
from normkit.torch._convert.reporting import outcomes
from normkit.torch._convert.reporting.turns import stopwatch, take_turns
from normkit.torch._convert.running import norms
from normkit.torch._convert.running.waiting import Norm
from normkit.torch._convert.synchronize import FORMER_CLASS
from normkit.torch._private import backward_id

_ROUNDS, _PATIENCE_SECONDS = 15, 3.0


class Cost(NamedTuple):
    """Of one call, with its backward pass if the model is in training mode."""

    seconds: float
    peak_bytes: int


class Trial(NamedTuple):
    outcomes: dict[str, list[outcomes.Outcome]]
    """For each module by name, one for each call that ran on normkit."""
    calls: Counter[str]
    difference: float
    original: Cost
    converted: Cost


class _Journal:
    def __init__(self) -> None:
        self.outcomes = outcomes.Outcomes()

    def begun(self, norm: Any) -> None:
        """A norm that is a function belongs to the module whose method calls it."""
        norm.owner = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not isinstance(norm.owner, nn.Module):
            is_ours = str(frame.f_globals.get("__name__")).startswith("normkit.")
            norm.owner = None if is_ours else frame.f_locals.get((*frame.f_code.co_varnames, "")[0])
            frame = frame.f_back

    def ran(self, norm: Any, adds: bool, scales: bool, has_residual: bool, last: Any) -> None:
        steps = (
            adds and outcomes.ADD_BEFORE,
            scales and outcomes.MODULATION,
            has_residual and outcomes.ADD,
            last is not None and outcomes.name_of(last[0]),
        )
        owner = getattr(norm, "owner", norm.layer)
        if isinstance(owner, nn.Module) and backward_id() == -1:
            self.outcomes.of(owner).append(outcomes.fused_with(tuple(filter(None, steps))))  # type: ignore[arg-type]

    def unproved(self, module: nn.Module, reason: str) -> None:
        if not any(map(norms.is_norm, module.children())) and not norms.calls_function(
            type(module)
        ):
            self.outcomes.of(module).append(outcomes.unproved(reason))

    def folded(self, norm: Any) -> None:
        """Nothing more is told of this call."""
        self.outcomes.of(norm.layer).append(outcomes.FOLDED)
        norm.owner = None


@contextlib.contextmanager
def watch() -> Iterator[outcomes.Outcomes]:
    """Collects what becomes of each norm that reaches the engine."""
    before, Norm.journal = Norm.journal, _Journal()
    try:
        yield Norm.journal.outcomes
    finally:
        Norm.journal = before


def try_example(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Trial:
    converted, original = _twin(model), _twin(model)
    for module in original.modules():
        # It stays synchronised, or it would compute something else.
        vars(module).pop(FORMER_CLASS, None)
    revert(original)
    steps = [_stepper(twin, inputs, keywords) for twin in (original, converted)]
    # Offloaded parameters wait on the meta device.
    tensors = tensors_in((list(model.parameters()), inputs, keywords))
    device = next((one for one in tensors if not one.is_meta), torch.empty(0)).device
    calls: Counter[str] = Counter()

    def count(name: str, *_: Any) -> None:
        # A recomputation takes the same route again, and may stop within a norm.
        calls[name] += backward_id() == -1

    handles = [
        module.register_forward_pre_hook(functools.partial(count, name))
        for name, module in original.named_modules()
        if norms.is_norm(module)
    ]
    with _unchanged(model), _same_draws(device):
        with _same_draws(device):
            expected = steps[0]()
        for handle in handles:
            handle.remove()
        with watch() as ran:
            found = steps[1]()
        gaps = [_gap(*pair) for pair in zip(found, expected, strict=True)]
        del found, expected
        costs = _cost(steps, device)
    seen = {name: ran.of(module) for name, module in converted.named_modules()}
    return Trial(seen, calls, torch.tensor([0.0, *gaps]).max().item(), *costs)


def _gap(found: Tensor, expected: Tensor) -> float:
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    gaps = (found.cpu().double() - expected.cpu().double()).abs()[~is_same.cpu()]
    return gaps.max().item() if gaps.numel() else 0.0


@contextlib.contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    """Leaves the generators as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    devices, kind = ((), "cuda") if device.type == "cpu" else ([device], device.type)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """A closure in a copy still leads to the model's own layers."""
    buffers = [(one, one.detach().clone()) for one in model.buffers() if not is_lazy(one)]
    gradients = [(one, one.grad) for one in model.parameters() if not is_lazy(one)]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for buffer, values in buffers:
            buffer.data.copy_(values)
        for parameter, gradient in gradients:
            parameter.grad = gradient


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take the activations that a model has kept."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_computed = func is Tensor.__deepcopy__ and not args[0].is_leaf
        return args[0].detach().clone() if is_computed else func(*args, **kwargs or {})


def _twin(model: nn.Module) -> nn.Module:
    with _Detaching():
        twin = copy.deepcopy(model)
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        vars(ours).update(vars(theirs))
    return twin


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


def _stepper(model: nn.Module, inputs: Any, keywords: Any) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        # The model may change its inputs.
        fresh = {id(x): x.detach().clone() for x in tensors_in((inputs, keywords))}
        args, named = copy.deepcopy((inputs, keywords), fresh)
        with torch.set_grad_enabled(model.training):
            outputs = list(tensors_in(model(*args, **named)))
            losses = [y.float().square().mean() for y in outputs if y.requires_grad]
            if losses:
                torch.stack(losses).sum().backward()
                model.zero_grad()
        return [y.detach() for y in outputs]

    return step


def _cost(steps: list[Callable[[], Any]], device: torch.device) -> list[Cost]:
    wait = torch.get_device_module(device).synchronize
    measures = {str(index): stopwatch(step, wait=wait) for index, step in enumerate(steps)}
    times = take_turns(measures, _is_enough).values()
    return [
        Cost(statistics.median(seconds), peak_bytes(step, device))
        for seconds, step in zip(times, steps, strict=True)
    ]


def _is_enough(seconds: list[float]) -> bool:
    return len(seconds) >= (3 if 2 * sum(seconds) > _PATIENCE_SECONDS else _ROUNDS)


def peak_bytes(step: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that a step adds to what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events), default=0))
