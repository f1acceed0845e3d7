"""The registered operators under `torch.compile`, and export through PyTorch's own."""

import copy
import itertools
from functools import partial

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as nt
from comparing import assert_same, converted_pair, image, randomized, step
from normkit.torch._operators import CALL_LENGTH
from test_convert import stack


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Calls(nn.Module):
    """A layer, with keywords made from its input."""

    def __init__(self, layer, *keywords):
        super().__init__()
        self.layer, self.keywords = layer, keywords

    def forward(self, x):
        keywords = {}
        if "residual" in self.keywords:
            keywords["residual"] = x.cos()
        if "mask" in self.keywords:
            keywords["mask"] = x[:, :1] > -1
        if "offsets" in self.keywords:
            keywords["offsets"] = torch.arange(3).clamp(max=1) * x.size(0)
        if "scale" in self.keywords:
            keywords["scale"], keywords["shift"] = x[:, :1].sin(), x.tanh()
        if "branch" in self.keywords:
            return torch.mul(*self.layer(x, branch=x.sin(), gate=x[:, :1].cos(), **keywords))
        return self.layer(x, **keywords)


LAYERS = {
    "batch": (Calls(nt.BatchNorm2d(4, activation="relu"), "residual"), (3, 4, 5, 5)),
    "averaged": (Calls(nt.BatchNorm1d(4, momentum=None), "residual"), (6, 4)),
    "masked": (Calls(nt.BatchNorm1d(4, activation=nn.PReLU(4)), "mask"), (3, 4, 5)),
    "instance": (Calls(nt.InstanceNorm1d(4, track_running_stats=True)), (3, 4, 5)),
    "packed": (Calls(nt.GroupNorm(2, 4, activation="silu"), "offsets", "residual"), (6, 4)),
    "layer": (Calls(nt.LayerNorm(5, activation="gelu")), (3, 4, 5)),
    "rms": (Calls(nt.RMSNorm(5)), (3, 4, 5)),
    "modulated": (Calls(nt.RMSNorm(5, weight_offset=1.0), "scale", "branch"), (3, 4, 5)),
    "axis": (Calls(nt.LayerNorm(4, axis=1)), (3, 4, 5)),
    "sparse": (Calls(nt.BatchNormLeakyReLU(4)), (6, 4)),
    "data": (Calls(nt.DataNorm(4, decay=0.5, slot_dim=2, affine=True)), (6, 4)),
}


def layer_pair(kind):
    layer, shape = LAYERS[kind]
    layer = copy.deepcopy(layer).double()
    return copy.deepcopy(layer), layer, shape


def compiled(model, backend="aot_eager"):
    model.compile(fullgraph=True, dynamic=True, backend=backend)
    return model


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_compiled_layer_runs_the_engine_for_any_batch(kind, engine_only):
    layer, eager, (batch, *rest) = layer_pair(kind)
    assert_same(compiled(layer), eager, image(batch + 4, *rest))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(layer, eager, image(batch + 8, *rest))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_opcheck(kind, training):
    layer, _, shape = layer_pair(kind)
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if "normkit" in str(target):
                calls.append((target, copy.deepcopy(torch.fx.node.map_aggregate(args, leaf))))
            return super().call_function(target, args, kwargs)

    def leaf(x):
        return x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x

    layer.compile(fullgraph=True, backend=lambda graph, _: Recorder(graph).run)
    layer.train(training)(channels_last(image(*shape)).requires_grad_())
    [(operator, arguments)] = calls
    torch.library.opcheck(operator, arguments)

    with torch.no_grad():
        y, ticket, *_ = operator(*arguments)
    tensors = [x.detach() if torch.is_tensor(x) else x for x in arguments[:CALL_LENGTH]]
    wanted = [x is not None for x in arguments[:7]]
    torch.library.opcheck(torch.ops.normkit.norm_backward, (*tensors, ticket, y.sin(), wanted))


@pytest.mark.parametrize("kind", ["batch", "data"])
def test_saved_tensors_may_be_moved_and_differentiated_twice(kind):
    layer, eager, shape = layer_pair(kind)
    compiled(layer, "eager")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_same(layer, eager, image(*shape))
    x, found = image(*shape).requires_grad_(), []
    for model in (layer, eager):
        [slope] = torch.autograd.grad(model.train()(x).pow(3).sum(), x, create_graph=True)
        found += torch.autograd.grad(slope.square().sum(), x)
    assert_close(*found)


def test_inductor_on_a_converted_model(engine_only):
    converted, original = converted_pair(stack())
    assert_same(compiled(converted, "inductor"), original, channels_last(image()))


class Checkpointed(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.layer, x, **self.options) if self.options else self.layer(x)
        return x


@pytest.mark.parametrize(
    ("place", "backend"),
    [*itertools.product(["reentrant", "inside"], ["eager", "aot_eager"]), ("around", "aot_eager")],
)
@pytest.mark.parametrize("kind", ["averaged", "data"])
def test_checkpointing_updates_the_state_once(kind, place, backend):
    layer, eager, shape = layer_pair(kind)
    model = Checkpointed(layer, use_reentrant=place == "reentrant")
    (model if place == "around" else layer).compile(fullgraph=True, backend=backend)
    x = image(*shape) * 100
    assert_close(step(model, x), step(Checkpointed(eager), x))


def test_a_recomputation_repeats_the_noise():
    layer = compiled(nt.SparseBatchNorm(4, noise=0.5).double())
    model = Checkpointed(layer, use_reentrant=False, preserve_rng_state=False)
    x = image(6, 4)
    found, expected = step(model, x), step(Checkpointed(layer), x)
    assert_close(found["input gradients"], expected["input gradients"])


def test_compiled_function_transforms():
    layer, x = randomized(nt.LayerNorm(5, activation="silu")), image(3, 4, 5)
    gradients = torch.vmap(torch.func.grad(lambda x: layer(x).square().sum()))
    assert_close(torch.compile(gradients, fullgraph=True, backend="aot_eager")(x), gradients(x))


def test_a_converted_model_under_transforms_and_a_gradient_penalty():
    found, x = [], image().requires_grad_()
    for model in converted_pair(stack().eval()):
        [slope] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        penalty = torch.autograd.grad(slope.square().sum(), model[1].weight)
        found.append((penalty, torch.func.jvp(model, (x,), (x,)), torch.vmap(model)(x[:, None])))
    assert_close(*found)


def exportable():
    ours = nt.GroupNorm(2, 4, activation="silu"), nt.BatchNorm2d(4, activation="relu6")
    return randomized(nn.Sequential(stack(), nn.GroupNorm(2, 4), nn.SiLU(), *ours)).float().eval()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("change", [nt.convert, nt.fold])
def test_export_has_only_standard_operators(change, strict):
    model, x = exportable(), image(6, 4, 5, 5).float()
    expected, shapes = model(x), ({0: torch.export.Dim("batch")},)
    program = torch.export.export(change(model), (x[:3],), dynamic_shapes=shapes, strict=strict)
    assert "normkit" not in str([node.target for node in program.graph.nodes])
    assert_close(program.module()(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["converted", "batch", "masked", "layer", "rms", "sparse", "data"])
def test_onnx_runtime_runs_the_export(kind):
    model, _, shape = layer_pair(kind) if kind in LAYERS else (nt.convert(exportable()), 0, ())
    model, x = model.float().eval(), image(*shape).float()
    proto = torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    [y] = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("norm", "shape", "scale"),
    [
        (partial(nt.functional.layer_norm, normalized_shape=4, axis=2), (2, 3, 4, 5), (2, 1, 4, 1)),
        (partial(nt.functional.layer_norm, normalized_shape=2, axis=0), (2, 3, 5), (2, 1, 1)),
        (partial(nt.functional.layer_norm, normalized_shape=2, axis=0), (2, 3, 5), (2, 3, 1)),
        (partial(nt.functional.group_norm, num_groups=2, offsets=[0, 2, 4]), (4, 4), (4, 4)),
    ],
)
def test_a_scale_that_the_engine_does_not_walk(norm, shape, scale):
    x, scale = torch.randn(shape), torch.randn(scale)
    assert_close(torch.compile(norm, backend="aot_eager")(x, scale=scale), norm(x, scale=scale))


def test_out_may_be_the_input():
    def in_place(x):
        z = x * 2
        return layer(z, out=z).sin().sum()

    layer, x = nt.BatchNormReLU(3), torch.randn(5, 3, requires_grad=True)
    compiled = torch.compile(in_place, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(in_place(x), x))


@pytest.mark.filterwarnings("ignore")
def test_the_tracing_exporter_sees_a_write_to_columns(tmp_path):
    class Joined(nn.Sequential):
        def forward(self, x):
            joined = x.new_zeros(5, 12)
            self[0](x, out=joined[:, :6])
            return joined + 1

    model, (x, other), path = (
        Joined(nt.BatchNormReLU(6)).eval(),
        torch.randn(2, 5, 6),
        tmp_path / "m",
    )
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
    [y] = onnxruntime.InferenceSession(path).run(None, {"x": other.numpy()})
    assert_close(torch.from_numpy(y), model(other).detach())
