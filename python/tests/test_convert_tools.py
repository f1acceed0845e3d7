"""A converted model beside the tools that copy, look up, trace, wrap and store modules."""

import abc
import copy
import functools
import gc
import inspect
import io
import pickle
import pickletools
import time
import typing
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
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
    randomized,
    statuses,
    step,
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


def test_a_converted_class_passes_for_its_original():
    kind = type(nt.convert(Block()))
    assert kind is type(nt.convert(Block()))
    assert (kind, repr(kind), kind.forward) == (Block, repr(Block), Block.forward)
    assert {Block: 1}[kind]
    assert isinstance(Block(), kind)
    assert pickle.loads(pickle.dumps(kind)) is Block


class Registered(Block, abc.ABC):
    subclasses = 0

    def __init_subclass__(cls):
        Registered.subclasses += 1


def test_a_base_class_hears_of_no_subclass():
    converted, original = converted_pair(Registered())
    assert_same(converted, original, image())
    assert not issubclass(int, Registered)
    assert Registered.subclasses == 0


@pytest.mark.parametrize("first", [abc.ABC, typing.Generic[typing.AnyStr]])
def test_the_first_base_may_have_no_attributes(first):
    class Mixed(first, Block):
        pass

    converted, original = converted_pair(Mixed())
    assert_same(converted, original, image())
    assert is_fused(converted)
    assert type(nt.revert(converted)) is Mixed
    assert "__init_subclass__" not in vars(Mixed)


def test_a_forward_that_a_removed_hook_has_left_is_no_obstacle():
    model = Block().double()
    for module in model.modules():
        module.forward = module.forward
    assert is_fused(nt.convert(model))


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_a_wrapped_forward_is_reported_and_reverted(is_converted_first):
    model = (nt.convert(Block()) if is_converted_first else Block()).double()
    model.forward = scaled(model.forward)
    assert is_fused(nt.convert(model)) == is_converted_first
    assert statuses(model)["bn"] == ("fused" if is_converted_first else "skipped")
    assert not is_fused(nt.revert(model))


class Scales(Block):
    factor = 1


class ScalesMore(Scales):
    factor = 2

    def forward(self, x, /, shift=0, *rest, power: int = 1, **more):
        return (super().forward(x) * self.factor + shift + len(rest) + len(more)) ** power


def test_a_method_keeps_its_parameters(monkeypatch):
    (converted, original), x = converted_pair(ScalesMore()), image()
    assert inspect.getfullargspec(converted.forward) == inspect.getfullargspec(original.forward)
    assert_same(converted, original, x)
    assert_close(converted(x, 1, 2, power=2, x=0), original(x, 1, 2, power=2, x=0))
    monkeypatch.setattr(ScalesMore.forward, "__defaults__", (3,))
    assert_close(converted(x), original(x))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("factor", 5),
        ("forward", lambda _, x: x),
        ("_load_from_state_dict", id),
    ],
)
def test_a_patch_through_the_converted_class_is_undone(name, value):
    converted, original = converted_pair(ScalesMore())
    before = dict(vars(ScalesMore))
    with mock.patch.object(type(converted), name, value):
        with mock.patch.object(type(converted), name, None):
            pass
        assert vars(ScalesMore)[name] is value
    assert vars(ScalesMore) == before
    assert_same(converted, original, image())


def test_a_converted_class_may_hold_tensors():
    class Anchored(Block):
        anchors = torch.tensor(3)

    kind, values = type(nt.convert(Anchored())), torch.ones(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "anchors", None)
    assert Anchored.anchors == 3
    kind.cache, reference = (values,), weakref.ref(values)
    kind.cache = values = None
    assert reference() is None


def test_a_module_may_find_and_set_its_attributes_in_its_own_way():
    class Guarded(Block):
        def __getattribute__(self, name):
            found = super().__getattribute__(name)
            return (lambda x: found(x) - 1) if name == "forward" else found

        def __setattr__(self, name, value):
            assert name != "__class__"
            super().__setattr__(name, value)

    assert_same(*converted_pair(nn.Sequential(Guarded(), nn.ReLU())), image())


class HoldsTensor(Block):
    anchors = torch.empty(0)

    def forward(self, x):
        return super().forward(x) + self.anchors.sum()


def test_a_tensor_on_the_class():
    assert_same(*converted_pair(HoldsTensor()), image())


class AsksExactly(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x) * (2 if type(self.block) is Block else 3)


class NamesItself(Block):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


@pytest.mark.parametrize("build", [AsksExactly, lambda: nn.Sequential(NamesItself())])
def test_a_class_that_the_model_needs_is_kept_and_still_fuses(build):
    converted, original = converted_pair(build())
    assert_same(converted, original, image())
    assert is_fused(pickle.loads(pickle.dumps(converted)))
    assert b"normkit" not in pickle.dumps(nt.revert(converted))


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


def scaled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) * 2

    return wrapper


def unnamed(function):
    def wrapper(self, x):
        return function(self, x + 1)

    return wrapper


class Decorated(Parts):
    @torch.enable_grad()
    @scaled
    @unnamed
    def forward(self, x):
        return self.__finish(self.bn(x))

    def __finish(self, x):
        return self.act(x)


def checkpointed(function):
    @functools.wraps(function)
    def wrapper(self, x, how):
        if how == "partial":
            return checkpoint(functools.partial(function, self), x, use_reentrant=True)
        return checkpoint(function, self, x, use_reentrant=False)

    return wrapper


class Checkpointed(Parts):
    @checkpointed
    def forward(self, x):
        return self.conv(self.act(self.bn(x)))


class CallsCheckpointed(Checkpointed):
    def forward(self, x, how):
        return super().forward(x, how) * 2


@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("how", ["partial", "arguments"])
@pytest.mark.parametrize("kind", [Checkpointed, CallsCheckpointed])
def test_a_decorator_may_hand_its_method_to_a_checkpoint(kind, how, save_memory):
    original = randomized(kind()).eval()
    converted, x = nt.convert(copy.deepcopy(original), save_memory=save_memory), image()
    with operators() as counts:
        found = step(converted, x, how=how)
    assert not {"relu", "batch_norm"}.intersection(counts)
    assert_close(found, step(original, x, how=how))
    step(converted.train(), x, how=how)
    assert converted.bn.num_batches_tracked == 1


def test_decorators_take_effect_and_the_method_fuses():
    converted, original = converted_pair(Decorated())
    assert_same(converted, original, image())
    assert is_fused(converted)
    assert statuses(converted)["bn"] == "fused"


@pytest.mark.parametrize(
    "patch",
    [
        mock.patch("torch.nn.functional.batch_norm", lambda x, *_, **__: x * 2),
        mock.patch("torch.batch_norm", lambda x, *_: x * 2),
        mock.patch("torch.relu_", torch.tanh),
        mock.patch.object(nn.BatchNorm2d, "forward", lambda _, x: x * 2),
        mock.patch.object(torch.Tensor, "__iadd__", lambda left, right: left - right),
        mock.patch.object(nn.BatchNorm2d, "_call_impl", lambda _, x: x * 2, create=True),
        mock.patch.object(Block, "_call_impl", lambda _, x: x * 2, create=True),
        mock.patch.object(Block, "bn", property(lambda _: torch.sin), create=True),
        mock.patch.object(Block, "__getattr__", lambda *_: torch.sin, create=True),
    ],
)
def test_a_function_patched_later_is_used(patch):
    converted, original = converted_pair(stack())
    assert_same(converted, original, image())
    with patch:
        assert_same(converted, original, image())


def test_patching_the_class_of_a_converted_module_reaches_its_original():
    converted, original = converted_pair(Block())
    kind, forward = type(converted), Block.forward
    kind.forward = scaled(kind.forward)
    try:
        assert_same(converted, original, image())
    finally:
        kind.forward = forward


def test_a_class_reloaded_in_place(tmp_path):
    source = "from comparing import Parts\nclass Net(Parts):\n def forward(s, x{}): return {}\n"
    old = load(source.format("", "s.act(s.bn(x))"), tmp_path / "before_reload.py").Net
    new = load(source.format(", k=2", "s.bn(x).tanh() * k"), tmp_path / "after_reload.py").Net
    converted, original = converted_pair(old())
    assert_same(converted, original, image())
    old.forward.__code__, old.forward.__defaults__ = new.forward.__code__, (2,)
    assert_same(converted, original, image(), k=3)
    assert is_fused(converted)


class Patches(Parts):
    def forward(self, x):
        x = self.act(self.bn(x))
        with mock.patch("torch.batch_norm", lambda x, *_: x * 2):
            x = self.act(self.bn(x))
        x = self.act(self.bn(x))
        patch = mock.patch("torch.relu_", torch.tanh)
        patch.start()
        x = self.act(self.bn(x))
        patch.stop()
        return x


def test_a_patch_made_within_the_method_is_used():
    assert_same(*converted_pair(Patches()), image())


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


def test_revert_reaches_a_class_derived_since():
    model = nt.convert(Block().double())
    model.gain = nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(model, "gain", nn.Tanh())
    assert is_fused(model)
    parametrize.remove_parametrizations(nt.revert(model), "gain")
    assert type(model) is Block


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
