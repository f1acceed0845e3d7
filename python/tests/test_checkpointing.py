"""A recomputed forward pass repeats the first, and updates no state."""

import contextlib
import functools
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nt
from comparing import held_bytes


@pytest.fixture(params=[(True, True), (True, False), (False, True), (False, False)], ids=str)
def recomputed(request):
    reentrant, keeps_generator = request.param
    return functools.partial(
        checkpoint, use_reentrant=reentrant, preserve_rng_state=keeps_generator
    )


def test_a_batch_counts_once(recomputed):
    layer = nt.BatchNorm1d(1)
    recomputed(layer, torch.tensor([[0.0], [2.0]], requires_grad=True)).sum().backward()
    state = [buffer.item() for buffer in layer.buffers()]
    assert state == pytest.approx([0.1, 1.1, 1])


def once(wrap, model, x):
    return wrap(model, x)


def micro_batches(wrap, model, x):
    return wrap(model, x) + 2 * wrap(model, x) + 3 * wrap(model, x + 1)


def shared_in_one_region(wrap, model, x):
    return wrap(lambda x: model(x) * model(x) + model(model(x)), x)


def inside_and_outside(wrap, model, x):
    return model(wrap(model, model(x)))


def nested(wrap, model, x):
    return wrap(lambda x: model(wrap(model, model(x) * x)), x)


LAYERS = {
    "data": lambda: nt.DataNorm(4, decay=1e-4, affine=True, activation="tanh"),
    "noise": lambda: nt.SparseBatchNorm(4, leakiness=0.3, noise=0.5),
    "instance": lambda: nt.InstanceNorm1d(6, track_running_stats=True, affine=True),
}


@pytest.mark.parametrize(
    "use", [once, micro_batches, shared_in_one_region, inside_and_outside, nested]
)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_gradients_and_state_are_as_without_it(layer, use, recomputed):
    results = []
    for wrap in (lambda function, x: function(x), recomputed):
        torch.manual_seed(0)
        model = nn.Sequential(LAYERS[layer](), nn.Softplus()).double()
        x = (3 * torch.randn(6, 4).double()).requires_grad_()
        loss = use(wrap, model, x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        results.append((x.grad, [p.grad for p in model.parameters()], model.state_dict()))
    assert_close(*results)


def test_a_different_recomputation_is_an_error():
    layer, calls = nt.DataNorm(2), iter([1, 2])

    def region(x):
        return sum(layer(x) for _ in range(next(calls)))

    y = checkpoint(region, torch.ones(3, 2, requires_grad=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="summary that it first used"):
        y.sum().backward()


def build(layer):
    torch.manual_seed(0)
    return LAYERS[layer]().double()


def outcome(run, *layers):
    torch.manual_seed(1)
    x = (3 * torch.randn(6, 4).double()).requires_grad_()
    run(x).square().sum().backward()
    return x.grad, [([p.grad for p in layer.parameters()], layer.state_dict()) for layer in layers]


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_run_from_a_gradient_hook_is_no_repeat(layer, with_gradients, recomputed):
    hooked, plain, batch = build(layer), build(layer), torch.randn(6, 4).double()

    def hook(_):
        with torch.set_grad_enabled(with_gradients):
            hooked(batch)

    y = recomputed(hooked, batch.clone().requires_grad_())
    y.register_hook(hook)
    y.sum().backward()
    plain(batch), plain(batch)
    assert_close(hooked.state_dict(), plain.state_dict())


class Reversible(torch.autograd.Function):
    """Recomputes its second half first, on inputs that it finds by inverting."""

    @staticmethod
    def forward(ctx, x, first, second):
        ctx.halves = first, second
        left = x.sin() + first(x)
        right = x + second(left)
        ctx.save_for_backward(left, right)
        return left, right

    @staticmethod
    def backward(ctx, dleft, dright):
        (first, second), (left, right) = ctx.halves, ctx.saved_tensors
        with torch.enable_grad():
            left = left.detach().requires_grad_()
            (added := second(left)).backward(dright)
            x = (right - added).detach().requires_grad_()
            (x.sin() + first(x)).backward(dleft + left.grad)
        return x.grad + dright, None, None


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_reversible_block(layer, shared):
    def plainly(x, first, second):
        left = x.sin() + first(x)
        return left, x + second(left)

    def by(block):
        first = build(layer)
        second = first if shared else build(layer)
        return outcome(lambda x: torch.cat(block(x, first, second)), first, second)

    assert_close(by(Reversible.apply), by(plainly))


class Recomputed(torch.autograd.Function):
    """A checkpoint that is not PyTorch's. With `y`, the first pass ran somewhere else."""

    @staticmethod
    def forward(ctx, x, function, y=None):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x) if y is None else y.clone()

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(dy)
        return x.grad, None, None


@pytest.mark.parametrize("layer", ["data", "noise"])
def test_an_ambiguous_repeat_is_an_error(layer):
    model = build(layer)
    with pytest.raises(RuntimeError, match="no one call that matches"):
        outcome(lambda x: Recomputed.apply(x, lambda x: model(x) * model(x).exp()))

    model = build(layer)

    def elsewhere(x):
        with torch.no_grad():
            y = model(x)
        return Recomputed.apply(x, model, y)

    with pytest.raises(RuntimeError, match="no checkpoint that recomputes it"):
        outcome(elsewhere)


def test_a_pipeline_counts_its_batch_once():
    layer = nt.BatchNorm1d(4).double()
    outcome(lambda x: Recomputed.apply(x, layer, Recomputed.apply(x.detach(), layer)))
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize("watched", ["first", "second"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_mode_on_only_one_pass(layer, watched):
    def counter(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    model, plain = build(layer), build(layer)
    expected = outcome(plain, plain)[0], plain.state_dict()
    torch.manual_seed(1)
    x = (3 * torch.randn(6, 4).double()).requires_grad_()
    with counter("first"):
        loss = checkpoint(model, x, use_reentrant=False).square().sum()
    with counter("second"):
        loss.backward()
    assert_close((x.grad, model.state_dict()), expected)


@pytest.mark.parametrize("layer", LAYERS)
def test_hooks_within_a_checkpoint_and_selective_checkpoints(layer):
    def offloading(model, x):
        with torch.autograd.graph.save_on_cpu():
            y = model(x)
        return y.sin()

    def contexts():
        return create_selective_checkpoint_contexts(
            lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
        )

    def by(run):
        model = build(layer)
        return outcome(functools.partial(run, model), model)

    expected = by(offloading)
    for options in ({}, {"context_fn": contexts}):
        wrapped = functools.partial(checkpoint, offloading, use_reentrant=False, **options)
        assert_close(by(wrapped), expected)


@pytest.mark.parametrize("saved", ["sub", "mul", "add"])
def test_a_selective_checkpoint_may_save_operators_that_datanorms_update_uses(saved):
    def region(model, x):
        y = model(x)
        return ((y - x) * y + x).sin()

    def by(run):
        model = build("data")
        return outcome(functools.partial(run, model), model)

    operators = [getattr(torch.ops.aten, saved).Tensor]
    contexts = functools.partial(create_selective_checkpoint_contexts, operators)
    wrapped = functools.partial(checkpoint, region, use_reentrant=False, context_fn=contexts)
    assert_close(by(wrapped), by(region))


@pytest.mark.parametrize("layer", ["data", "noise"])
def test_records_go_with_the_backward_pass(layer, recomputed):
    model, x = build(layer), torch.randn(6, 4).double().requires_grad_()

    def step():
        loss = recomputed(model, x).sum()
        loss.backward()
        x.grad = None
        model.zero_grad()
        return loss

    gc.collect()
    # PyTorch's reentrant checkpoint keeps the generator's state on its node.
    allowed = 8 + torch.get_rng_state().numel() * all(recomputed.keywords.values())
    assert held_bytes(step)[1] <= allowed


def test_a_node_drops_the_engines_record():
    x = torch.randn(6, 4, requires_grad=True)
    y = nt.BatchNorm1d(4, activation="relu")(x, residual=x)
    y.sum().backward()
    assert y.grad_fn.record is None
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.sum().backward()
