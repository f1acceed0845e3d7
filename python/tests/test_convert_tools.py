"""A converted model beside the tools that copy, look up, trace, wrap and store modules."""

import copy
import functools
import gc
import io
import pickle
import pickletools
import time
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nt
from comparing import (
    Parts,
    assert_same,
    converted_pair,
    image,
    operators,
)
from programs import load
from test_convert import Block, is_fused, stack


def test_a_clone_of_the_attributes_runs_itself():
    model, x = nt.convert(Block().double()).eval(), image()
    clone = object.__new__(type(model))
    clone.__dict__ = {**vars(model), "_modules": {**model._modules, "conv": nn.Identity()}}
    assert_close(clone(x), (model.bn(x) + x).relu())


def test_a_model_with_accelerates_hooks_is_copied_and_converted_again():
    hooks = pytest.importorskip("accelerate.hooks")
    converted, original = converted_pair(Block())
    hooks.add_hook_to_module(converted, hooks.ModelHook())
    twin = nt.convert(copy.deepcopy(converted))
    nn.init.zeros_(converted.conv.weight)
    assert_same(twin, original, image())
    assert is_fused(twin)


@pytest.mark.parametrize("change", [nt.convert, nt.fold])
def test_deleting_frees_at_once(change):
    gc.collect()
    gc.disable()
    try:
        model = change(stack().double().eval())
        with torch.no_grad():
            model(image())
        alive = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


def test_a_parametrised_norm_is_freed():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.BatchNorm2d(4)), nn.ReLU())
    nt.convert(model)(image().float())
    alive = weakref.ref(model[0])
    del model
    gc.collect()
    assert alive() is None


def test_the_privacy_check_sees_batch_norm():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    assert validator.validate(nt.convert(Block()))


def test_a_trace_follows_the_mode():
    converted, original = converted_pair(stack())
    assert_same(*map(torch.fx.symbolic_trace, (converted, original)), image())


@pytest.mark.parametrize("strict", [True, False])
def test_an_export_holds_the_original_operators(strict):
    def targets(model):
        nodes = torch.export.export(model, (image(),), strict=strict).graph.nodes
        return [node.target for node in nodes if node.op == "call_function"]

    converted, original = converted_pair(stack())
    assert targets(converted) == targets(original)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gets_the_original_operators(dynamo, tmp_path):
    if not (dynamo or hasattr(torch.jit, "trace")):
        pytest.skip("this PyTorch has no TorchScript")
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript" if dynamo else "onnx")

    def types(model):
        path = tmp_path / "model.onnx"
        torch.onnx.export(model.float().eval(), (image().float(),), path, dynamo=dynamo)
        return [node.op_type for node in onnx.load(path).graph.node]

    converted, original = converted_pair(stack())
    assert types(converted) == types(original)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript():
    converted, original = converted_pair(stack())
    assert_same(torch.jit.script(converted), original, image())
    x = image()
    assert_close(torch.jit.script(nt.fold(converted.eval()))(x), original.eval()(x))


@pytest.mark.filterwarnings("ignore")
def test_a_quantiser_finds_the_same_layers():
    quantization = pytest.importorskip("torch.ao.quantization")
    if not hasattr(quantization, "quantize_dynamic"):
        pytest.skip("this PyTorch has no eager quantisation")
    original = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()).eval()
    models, x = (nt.convert(copy.deepcopy(original)), original), torch.randn(3, 4)
    fused = [quantization.fuse_modules(model, ["0", "1"]) for model in models]
    assert_close(*(quantization.quantize_dynamic(model)(x) for model in fused))


def test_equal_blocks_compile_once():
    torch.compiler.reset()
    graphs, (converted, original) = [], converted_pair(nn.Sequential(*[Block() for _ in range(3)]))

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in converted:
        block.compile(backend=backend, fullgraph=True)
    x = image().requires_grad_()
    assert_close(converted(x), original(x))
    assert len(graphs) == 1


def test_a_device_context_is_no_observer():
    converted, _ = converted_pair(stack())
    with torch.device("cpu"):
        assert is_fused(converted)


@pytest.mark.parametrize("counted_pass", [0, 1])
def test_a_counter_on_one_pass_of_a_checkpoint(counted_pass):
    converted, original = converted_pair(stack())
    x, counter = image(), FlopCounterMode(display=False)
    with counter if counted_pass == 0 else torch.enable_grad():
        y = checkpoint(converted, x, use_reentrant=False)
    with counter if counted_pass == 1 else torch.enable_grad():
        y.square().sum().backward()
    original(x).square().sum().backward()
    assert_close(converted.state_dict(), original.state_dict())
    assert_close(converted[0].weight.grad, original[0].weight.grad)


def test_a_network_run_from_a_gradient_hook_learns_statistics():
    model, x = nt.convert(Block().double()), torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: model(image()).new_ones(1).float())
    (x * 2).backward()
    assert model.bn.num_batches_tracked == 1


@pytest.mark.parametrize(
    "change",
    [
        nt.convert,
        nt.fold,
        functools.partial(nt.convert, sync=True),
        functools.partial(nt.convert, save_memory=True),
    ],
)
def test_a_pickle_names_only_public_things(change):
    model = change(stack().double().eval())
    model(image())
    names = [name for _, name, _ in pickletools.genops(pickle.dumps(model, 2)) if type(name) is str]
    ours = [name for name in names if name.startswith("normkit.")]
    assert ours
    assert all(name.removeprefix("normkit.torch ") in nt.__all__ for name in ours)
    assert b"normkit" not in pickle.dumps(nt.revert(model))


def test_weights_only_loading_needs_one_function_of_ours():
    torch.save(nt.convert(stack().double()), file := io.BytesIO())
    kinds = {type(module) for module in stack().modules()}
    with torch.serialization.safe_globals([nt.new_converted, *kinds]):
        assert is_fused(torch.load(io.BytesIO(file.getvalue())))


def repeater(x):
    def repeat(model, y, times):
        return y + x if times == 0 else repeat(model, model.act(model.bn(y)), times - 1)

    return repeat


class Recursive(Parts):
    def forward(self, x):
        repeat = repeater(x)
        return repeat(self, x, 2)


def test_a_closure_that_names_itself_is_freed_with_what_it_holds():
    converted, original = converted_pair(Recursive())
    assert_same(converted, original, image())
    x = image()
    held = weakref.ref(x)
    with operators() as counts:
        converted(x)
    assert not counts["batch_norm"]
    del x
    gc.collect()
    assert held() is None


def test_time_is_linear_in_a_methods_length(tmp_path):
    def seconds(lines):
        body = "".join(f"  y{n + 1} = s.act(s.bn(s.conv(y{n})))\n" for n in range(lines))
        source = f"from comparing import Parts\nclass Net(Parts):\n def forward(s, y0):\n{body}"
        model = load(f"{source}  return y{lines}", tmp_path / f"long_{lines}.py").Net().eval()
        start = time.process_time()
        nt.fold(model)
        spent = time.process_time() - start
        with operators() as counts:
            model.double()(image())
        assert not counts["batch_norm"]
        return spent

    assert seconds(600) < 30 * seconds(60)
