"""Comparing a converted model with its original."""

import contextlib
import copy
from collections import Counter

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import normkit.torch as nt


def randomized(model):
    """The model in float64, with norms that are far from the identity."""
    model.double()
    with torch.no_grad():
        for module in model.modules():
            if "Norm" in type(module).__name__:
                for name, values in (*module._parameters.items(), *module._buffers.items()):
                    if values is not None and values.is_floating_point():
                        values.uniform_(0.5 if name in ("weight", "running_var") else -0.5, 1.5)
    return model


def step(model, *inputs, **keywords):
    """The outputs, gradients and state after one forward and backward pass."""
    torch.manual_seed(1)
    leaves = [x.clone().requires_grad_() for x in inputs]
    arguments = [x.clone() for x in leaves]
    outputs = pytree.tree_leaves(model(*arguments, **keywords))
    model.zero_grad()
    sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in outputs).backward()
    return {
        "outputs": outputs,
        "inputs afterwards": arguments,
        "input gradients": [x.grad for x in leaves],
        "gradients": {name: p.grad for name, p in model.named_parameters()},
        "state": model.state_dict(),
    }


def assert_same(converted, original, *inputs, **keywords):
    for training in (True, False):
        found = step(converted.train(training), *inputs, **keywords)
        expected = step(original.train(training), *inputs, **keywords)
        assert_close(found, expected, rtol=1e-7, atol=1e-7)


def converted_pair(model):
    original = randomized(model)
    return nt.convert(copy.deepcopy(original)), original


@contextlib.contextmanager
def operators():
    """Counts PyTorch's operators, in a way that does not change which ones run."""
    counts = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    counts.update(
        event.name.removeprefix("aten::").rstrip("_") for event in profile.function_events
    )


def held_bytes(function):
    """The result, and the bytes that were allocated and not freed."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = profile.profiler.kineto_results.events()
    return result, sum(event.nbytes() for event in events if event.name() == "[memory]")


def statuses(model):
    return {entry.name: entry.status for entry in nt.report(model)}


class Parts(nn.Module):
    """Layers for the tests' own `forward` methods."""

    def __init__(self, activation=None):
        super().__init__()
        self.conv, self.other_conv = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.bn, self.other_bn = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.act = activation or nn.ReLU(inplace=True)
        self.drop, self.absent = nn.Dropout(0.5), None


def image(*shape):
    return torch.randn(shape or (3, 4, 5, 5), dtype=torch.float64)
