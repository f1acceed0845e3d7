"""A recomputed forward pass repeats the first, and updates no state."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as nt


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
