"""Generated models, crossed with the tools that people use beside `convert`."""

import contextlib
import copy
import functools
import os
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nt
from comparing import image, randomized, step
from programs import generate

PROGRAMS = int(os.environ.get("NORMKIT_PROGRAMS", "12"))
"""For each tool."""
STATUSES = ("skipped", "replaced", "fused")


class Through(nn.Module):
    """A model, called through a function of it and its input."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def within(context):
    def call(model, x):
        with context():
            return model(x)

    return functools.partial(Through, function=call)


def hooked(model):
    for module in list(model.modules())[1::3]:
        module.register_forward_hook(lambda _, __, y: y * 1.25)
    return model


def parametrised(model):
    for layer in (model.bn, model.conv, model.inner.layer, model.rms):
        parametrize.register_parametrization(layer, "weight", nn.Softplus())
    return model


def cloned(model):
    clone = object.__new__(type(model))
    clone.__dict__ = {**vars(model), "_modules": {**model._modules, "conv": nn.Identity()}}
    return clone


class Tripling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 3 if function.__name__ in ("gelu", "add", "group_norm") else result


def with_patches():
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch("torch.nn.functional.silu", lambda x, **_: x.sin()))
    stack.enter_context(mock.patch("torch.layer_norm", lambda x, *_: x / 2))
    stack.enter_context(mock.patch.object(nn.GELU, "forward", lambda _, x: x.cos()))
    return stack


def inferring(model):
    def call(model, x):
        with torch.no_grad():
            y = model(x)
        return y + x

    return Through(model, call)


TOOLS = {
    "nothing": lambda model: model,
    "no gradients": inferring,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "clone": cloned,
    "hooks": hooked,
    "parametrize": parametrised,
    "function mode": within(Tripling),
    "dispatch mode": within(lambda: FlopCounterMode(display=False)),
    "patches": within(with_patches),
    "fx": lambda model: torch.fx.symbolic_trace(model),
    "channels last": lambda model: Through(
        model, lambda model, x: model(x.contiguous(memory_format=torch.channels_last))
    ),
}


def programs(tool, folder, count=PROGRAMS):
    first = sum(tool.encode()) * 1000
    for seed in range(first, first + count):
        torch.manual_seed(seed)
        # With a bias of 0, a row that dropout has cleared would sit on a ReLU's kink.
        yield f"program {seed}", randomized(generate(seed, folder)), image(3, 4, 4, 4)


def assert_same_outputs(converted, original, x, name):
    converted.load_state_dict(original.state_dict())
    with torch.no_grad():
        found, expected = (model.eval()(x.clone()) for model in (converted, original))
    assert_close(found, expected, msg=lambda why: f"{name}: {why}")


def assert_same_steps(converted, original, x, name, modes=(True, False)):
    for training in modes:
        try:
            expected = step(original.train(training), x)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            # PyTorch cannot differentiate this program, so only its output counts.
            return assert_same_outputs(converted, original, x, name)
        found = step(converted.train(training), x)
        assert_close(found, expected, rtol=1e-7, atol=1e-7, msg=lambda why: f"{name}: {why}")
        assert found["outputs"][0].stride() == expected["outputs"][0].stride(), name


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_used_after_convert(tool, tmp_path):
    for name, model, x in programs(tool, tmp_path):
        converted = TOOLS[tool](nt.convert(copy.deepcopy(model)))
        assert_same_steps(converted, TOOLS[tool](model), x, name)


@pytest.mark.parametrize("tool", ["hooks", "parametrize", "fx"])
def test_a_tool_used_before_convert(tool, tmp_path):
    for name, model, x in programs(f"{tool} first", tmp_path):
        converted = nt.convert(TOOLS[tool](copy.deepcopy(model)))
        assert_same_steps(converted, TOOLS[tool](model), x, name)


@pytest.mark.parametrize("tool", ["nothing", "no gradients", "hooks", "pickle"])
def test_fold(tool, tmp_path):
    for name, model, x in programs(f"fold {tool}", tmp_path):
        folded = TOOLS[tool](nt.fold(copy.deepcopy(model).eval()))
        assert_same_steps(folded, TOOLS[tool](model), x, name, [False])


def test_saving_memory(tmp_path):
    for name, model, x in programs("memory", tmp_path):
        assert_same_steps(nt.convert(copy.deepcopy(model), save_memory=True), model, x, name)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_counts_a_batch_once(reentrant, tmp_path):
    for name, model, x in programs(f"checkpoint {reentrant}", tmp_path):
        converted = Through(
            nt.convert(copy.deepcopy(model)),
            lambda model, x: checkpoint(lambda x: model(x * 1), x, use_reentrant=reentrant),
        )
        assert_same_steps(converted, Through(model, lambda model, x: model(x * 1)), x, name)


@pytest.mark.parametrize("tracer", ["jit", "export", "dynamo"])
def test_a_tracer_sees_the_original_operators(tracer, tmp_path):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")

    def operators(model, x):
        if tracer == "jit":
            graph = torch.jit.trace(model, x.clone(), check_trace=False).inlined_graph
            return [node.kind() for node in graph.nodes()]
        graphs = [torch.export.export(model, (x.clone(),))] if tracer == "export" else []
        if tracer == "dynamo":
            torch.compiler.reset()
            backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
            torch.compile(model, backend=backend, fullgraph=True)(x.clone())
        return [node.target for node in graphs[0].graph.nodes if node.op.startswith("call")]

    for name, model, x in programs(tracer, tmp_path, PROGRAMS // 6):
        assert operators(nt.convert(copy.deepcopy(model)), x) == operators(model, x), name


def test_the_report_claims_only_what_runs(tmp_path):
    for name, model, x in programs("report", tmp_path):
        converted = nt.convert(model.eval())
        ran = {entry.name: entry for entry in nt.report(converted, x)}
        for said in nt.report(converted):
            if ran[said.name].detail != "the example does not call it":
                assert STATUSES.index(said.status) <= STATUSES.index(ran[said.name].status), name
