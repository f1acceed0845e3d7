"""Memory, version counters and everything that watches or transforms PyTorch code."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import normkit.torch as nt
import normkit.torch.functional as NF
from reference import Case, channels_last

DENSE = {
    "contiguous": lambda: torch.randn(2, 4, 3, 5),
    "channels_last": lambda: channels_last(torch.randn(2, 4, 3, 5)),
    "channels_last_3d": lambda: channels_last(torch.randn(2, 4, 3, 5, 2)),
    "one pixel": lambda: torch.randn(5, 4, 1, 1).to(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(2, 7, 4).mT,
}
ROW_STRIDED = {
    "columns": lambda: torch.randn(6, 9)[:, 2:6],
    "some channels": lambda: torch.randn(2, 9, 5)[:, 2:6],
    "some last channels": lambda: channels_last(torch.randn(2, 9, 5, 3))[:, 2:6],
}
EXOTIC = {
    "column-major": lambda: torch.randn(4, 6).T,
    "stepped": lambda: torch.randn(2, 4, 9)[..., ::2],
    "expanded": lambda: torch.randn(1, 4, 5).expand(3, 4, 5),
    "overlapping": lambda: torch.randn(9).unfold(0, 4, 1),
    "negated": lambda: torch._neg_view(torch.randn(2, 4, 5)),
    "imaginary": lambda: torch.randn(2, 4, 5, dtype=torch.complex64).conj().imag,
    "misaligned": lambda: (
        torch.frombuffer(bytearray(97), dtype=torch.float32, offset=1)
        .view(6, 4)
        .copy_(torch.randn(6, 4))
    ),
}


@pytest.mark.parametrize("name", DENSE | ROW_STRIDED | EXOTIC)
@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
def test_any_strides_work(name, kind, engine_only):
    make = (DENSE | ROW_STRIDED | EXOTIC)[name]
    x = make()
    weight = torch._neg_view(torch.randn(x.size(-1 if kind == "layer" else 1), 2)[:, 0])
    y, found = Case(kind, x, 1, weight, residual=make(), dy=make()).check()
    if name in DENSE and kind != "layer":
        assert y.stride() == found[0].stride() == x.stride()


def operators_run_by(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("name", DENSE | ROW_STRIDED)
def test_tensors_in_either_layout_are_not_copied(name):
    make = (DENSE | ROW_STRIDED)[name]
    case, dy = Case("batch", make(), residual=make(), activation=("relu",)), make()
    assert "aten::copy_" not in operators_run_by(lambda: case.through_torch(dy))


def test_columns_are_written_and_read_without_a_copy():
    layer, dy = nt.BatchNormReLU(3), torch.randn(5, 6)
    x = torch.randn(2, 5, 3).unbind()

    def step():
        joined = torch.empty(5, 6)
        layer(x[0], out=joined[:, :3])
        layer(x[1], out=joined[:, 3:])
        torch.autograd.grad(joined, layer.weight, dy)

    assert "aten::copy_" not in operators_run_by(step)


@pytest.mark.parametrize(("activation", "kept"), [("relu", False), (None, False), ("silu", True)])
def test_the_residual_is_kept_only_where_needed(activation, kept):
    residual = torch.randn(4, 3, requires_grad=True) * 2
    y = nt.BatchNorm1d(3, activation=activation)(torch.randn(4, 3), residual=residual)
    alive, output, loss = weakref.ref(residual), weakref.ref(y), y.sum()
    del residual, y
    assert (alive() is not None) == kept
    assert output() is None
    loss.backward()


def test_the_output_can_be_changed_in_place():
    x = torch.randn(6, 3, requires_grad=True)
    found = nt.BatchNorm1d(3, activation="tanh")(x).add_(x).relu_()
    expected = (nn.BatchNorm1d(3)(x).tanh() + x).relu()
    assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_changing_a_saved_input_is_an_error():
    x = torch.randn(6, 3)
    y = nt.BatchNorm1d(3)(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_updates_count_as_changes_to_the_buffers_where_pytorchs_do():
    def changed(layer):
        before = [buffer._version for buffer in layer.buffers()]
        layer(torch.randn(4, 3))
        return [b._version > old for b, old in zip(layer.buffers(), before, strict=True)]

    assert changed(nt.BatchNorm1d(3)) == changed(nn.BatchNorm1d(3)) == [False, False, True]
    assert all(changed(nt.DataNorm(3)))


def test_saved_tensors_may_come_back_in_another_layout():
    case = Case("batch", channels_last(torch.randn(2, 4, 3, 3)), residual=torch.randn(2, 4, 3, 3))
    case.activation = (nn.ReLU(),)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        case.check()


def test_strided_running_statistics_are_updated():
    both, theirs, x = torch.tensor([[0.0, 1.0]] * 3), nn.BatchNorm1d(3), torch.randn(5, 3)
    NF.batch_norm(x, both[:, 0], both[:, 1], training=True)
    theirs(x)
    assert_close(both.unbind(1), (theirs.running_mean, theirs.running_var))


def test_given_statistics_that_require_gradients_get_them():
    x, (mean, variance) = torch.randn(5, 3), torch.rand(2, 3, requires_grad=True) + 1
    expected = (x - mean) / (variance + 1e-5).sqrt()
    assert_close(
        torch.autograd.grad(NF.batch_norm(x, mean, variance).sum(), (mean, variance)),
        torch.autograd.grad(expected.sum(), (mean, variance)),
    )


@pytest.mark.parametrize("layer", [nt.BatchNorm1d, nt.DataNorm])
def test_second_derivatives_use_the_statistics_of_their_time(layer):
    layer, x = layer(3, activation="tanh").eval(), torch.randn(5, 3, requires_grad=True)
    y = layer(x)
    expected = torch.autograd.grad(y.sum(), x, retain_graph=True)
    layer.train()(torch.randn(5000, 3) + 9)
    assert_close(torch.autograd.grad(y.sum(), x, create_graph=True), expected)


def test_a_gradient_penalty_with_the_input_as_residual():
    x, results = torch.randn(6, 3).double().requires_grad_(), []
    ours, theirs = nt.BatchNorm1d(3, activation="relu").double(), nn.BatchNorm1d(3).double()
    for y, layer in ((ours(x, residual=x), ours), ((theirs(x) + x).relu(), theirs)):
        (slope,) = torch.autograd.grad((y**3).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), (x, *layer.parameters())))
    assert_close(*results)
    assert_close(ours.state_dict(), theirs.state_dict())


class Block(nn.Module):
    """Every kind of layer."""

    def __init__(self):
        super().__init__()
        self.first = nt.BatchNorm1d(4, activation=nn.ReLU())
        self.rest = nn.Sequential(
            nt.GroupNorm(1, 4, activation="silu"),
            nt.DataNorm(4, slot_dim=2),
            nt.BatchNormLeakyReLU(4),
            nt.LayerNorm(4, activation=nn.PReLU(4)),
            nt.RMSNorm(4),
        )

    def forward(self, x):
        return self.rest(self.first(x, residual=x))


CAPTURES = {
    "compile": lambda m, x: torch.compile(m, fullgraph=True, dynamic=True, backend="aot_eager"),
    "export": lambda m, x: torch.export.export(m, (x,)).module(),
    "fx": lambda m, x: torch.fx.symbolic_trace(m),
    "jit": lambda m, x: torch.jit._trace.trace(m, x, check_trace=False),
    "make_fx": lambda m, x: make_fx(m)(x),
    "pre_dispatch": lambda m, x: make_fx(m, pre_dispatch=True)(x),
}


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_captured_graphs_compute_and_update_the_same(capture):
    model, eager = Block().double(), Block().double()
    captured = CAPTURES[capture](model, torch.randn(6, 4).double())
    eager.load_state_dict(model.state_dict())
    x, dy = torch.randn(6, 4).double().requires_grad_(), torch.randn(6, 4).double()
    y, expected = captured(x), eager(x)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, x, dy), torch.autograd.grad(expected, x, dy))
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("training", [False, True])
def test_an_fx_graph_follows_the_mode_and_runs_a_hook_once(training):
    layers = nt.BatchNorm1d(4), nt.SyncBatchNorm(4), nt.DataNorm(4), nt.BatchNormReLU(4)
    tracking = nt.InstanceNorm1d(2, track_running_stats=True)
    model = nn.Sequential(*layers, nn.Unflatten(1, (2, 2)), tracking).train(training)
    model[0].register_forward_hook(lambda layer, inputs, y: y + 1)
    traced, x = torch.fx.symbolic_trace(copy.deepcopy(model)), torch.randn(6, 4)
    assert_close(traced.train(not training)(x), model.train(not training)(x))
    assert_close(traced.state_dict(), model.state_dict())


def test_fx_keeps_a_mode_that_a_subclass_sets():
    class Frozen(nt.BatchNorm1d):
        def forward(self, x):
            training, self.training = self.training, False
            y = super().forward(x)
            self.training = training
            return y

    model, x = nn.Sequential(Frozen(4)), torch.randn(3, 4)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize("kind", [nt.LayerNorm, nt.RMSNorm])
def test_fx_keeps_the_norm_of_a_buffer(kind):
    class Positions(nn.Sequential):
        def forward(self, x):
            return x + self[0](self.positions)

    model, x = Positions(kind(4)), torch.randn(3, 4)
    model.register_buffer("positions", torch.randn(3, 4))
    traced = torch.fx.symbolic_trace(model)
    nn.init.normal_(model[0].weight)
    assert_close(traced(x), model(x))


def test_torch_func_and_batched_gradients():
    ours, x = nt.GroupNorm(2, 4, activation="gelu"), torch.randn(2, 4, 3)
    theirs = nn.Sequential(nn.GroupNorm(2, 4), nn.GELU())
    expected = torch.func.jacrev(theirs)(x)
    assert_close(torch.func.jacrev(ours)(x), expected)
    assert_close(torch.func.jacfwd(ours)(x), expected)
    assert_close(torch.autograd.functional.jacobian(ours, x, vectorize=True), expected)
    assert_close(torch.vmap(ours)(x[:, None])[:, 0], theirs(x))


def test_batched_gradients_through_a_residual_and_relu():
    layer, x = nt.LayerNorm(4, activation="relu"), torch.randn(2, 4, requires_grad=True)
    y, rows = layer(x, residual=x), torch.eye(8).view(8, 2, 4)

    def pull_back(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    expected = torch.stack([pull_back(dy) for dy in rows])
    assert_close(torch.vmap(pull_back)(rows), expected)
    assert_close(torch.autograd.grad(y, x, rows, is_grads_batched=True)[0], expected)


def test_tensors_without_memory():
    y = Block().to("meta")(torch.empty(6, 4, device="meta"))
    assert (y.shape, y.device.type) == ((6, 4), "meta")
    with FakeTensorMode():
        assert Block()(torch.empty(6, 4)).shape == (6, 4)
    assert not NF.layer_norm(torch._efficientzerotensor(2, 3), 3).any()


def test_subclasses_keep_their_type():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(2, 5)
    y = NF.layer_norm(x.as_subclass(Tagged), 5)
    assert type(y) is Tagged
    assert_close(y.as_subclass(torch.Tensor), NF.layer_norm(x, 5))


def test_a_default_device_does_not_move_outputs(engine_only):
    x = torch.randn(3, 8)[:, ::2]
    with torch.device("meta"):
        y = NF.layer_norm(x, 4)
    assert_close(y, nn.functional.layer_norm(x, [4]))


def test_calls_from_many_threads(engine_only):
    cases = [Case("group", torch.randn(4, 8, 1000 + 500 * index), 2) for index in range(8)]
    expected = [case.through_torch(case.x) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda case: case.through_torch(case.x), cases))
    assert_close(found, expected, rtol=0, atol=0)
