"""What PyTorch's own layers allow, ours allow, with the same result."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close

import normkit.torch as nt
import normkit.torch.functional as NF

NORMS = [
    ("BatchNorm1d", (4,), {}),
    ("InstanceNorm1d", (4,), {"affine": True}),
    ("GroupNorm", (2, 4), {}),
    ("LayerNorm", (5,), {}),
    ("RMSNorm", (5,), {}),
]
each_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm[0])
each_activation = pytest.mark.parametrize("activation", [None, nn.ReLU(), nn.SiLU()], ids=str)
each_order = pytest.mark.parametrize("create_graph", [False, True])


def both(norm, activation=None):
    """Our layer and PyTorch's, each with a function of x and a residual."""
    name, args, options = norm
    ours = getattr(nt, name)(*args, **options, activation=activation)
    theirs = getattr(nn, name)(*args, **options)

    def unfused(x, residual=None):
        z = theirs(x) if residual is None else theirs(x) + residual
        return z if activation is None else activation(z)

    return (ours, ours), (theirs, unfused)


def sample(seed=0):
    return torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(seed))


@each_norm
@each_order
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6()], ids=str)
def test_a_flat_slope_stops_an_infinite_gradient(norm, activation, with_residual, create_graph):
    found = []
    for _, run in both(norm, activation):
        x = sample().requires_grad_()
        y = run(x, residual=x if with_residual else None)
        found += torch.autograd.grad(y.sqrt().sum(), x, create_graph=create_graph)
    assert found[0].isfinite().all()
    assert_close(*found, rtol=1e-3, atol=1e-3)


@each_norm
@each_order
@pytest.mark.parametrize("deviation", [1e13, 3e14, 1e15, 1e17])
def test_gradients_at_a_huge_deviation(norm, deviation, create_graph, route):
    (layer, _), (exact, _) = both(norm)
    x, dy = (deviation * sample()).requires_grad_(), 1e-6 * sample(1)
    [found] = torch.autograd.grad(layer(x), x, dy, create_graph=create_graph)
    [expected] = torch.autograd.grad(exact.double()(x.double()), x, dy.double())
    is_right = (found - expected).abs() <= 1e-10 / deviation
    assert (is_right | (found.isnan() & (deviation > 1e15))).all()


@each_norm
@each_activation
@each_order
def test_the_bias_may_change_before_backward(norm, activation, create_graph):
    found = []
    for layer, run in both(norm, activation):
        x = sample().requires_grad_()
        y = run(x)
        if not found and norm[0] != "RMSNorm":
            nn.init.ones_(layer.bias)
        sources = (x, *layer.parameters())
        found.append(torch.autograd.grad(y, sources, sample(1), create_graph=create_graph))
    assert_close(*found)


@each_norm
@each_activation
def test_the_input_of_a_frozen_norm_may_change(norm, activation):
    found = []
    for layer, run in both(norm, activation):
        layer.requires_grad_(False).eval()
        x, residual = sample(), sample(1).requires_grad_()
        y = run(x, residual=residual)
        x.neg_()
        layer.weight.neg_()
        found += torch.autograd.grad(y, residual, sample(2))
    assert_close(*found)


@each_norm
@each_activation
@each_order
@pytest.mark.parametrize("with_residual", [False, True])
def test_a_negated_view_as_the_gradient(norm, activation, with_residual, create_graph):
    found = []
    for _, run in both(norm, activation):
        x, dy = sample().requires_grad_(), torch.complex(sample(1), sample(2)).conj().imag
        y = run(x, residual=x if with_residual else None)
        found += torch.autograd.grad(y, x, dy, create_graph=create_graph)
    assert_close(*found)


@pytest.mark.parametrize("norm", NORMS[1:4], ids=lambda norm: norm[0])
@each_activation
def test_per_sample_gradients(norm, activation):
    (ours, _), (theirs, _) = both(norm, activation)
    model = nn.Sequential(theirs, activation or nn.Identity())
    for layer in (ours, model):
        (call_for_per_sample_grads(layer, batch_size=3)(sample()) * sample(1)).sum().backward()
    assert_close(*([p.grad_sample for p in layer.parameters()] for layer in (ours, theirs)))


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("counter", [None, torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_a_counter_of_any_type_or_none(counter, momentum, route):
    layers = nt.BatchNorm1d(4, momentum=momentum), nn.BatchNorm1d(4, momentum=momentum)
    for layer in layers:
        layer.num_batches_tracked = None if counter is None else torch.zeros((), dtype=counter)
    for seed in range(3):
        assert_close(*(layer(sample(seed)) for layer in layers))
    assert_close(*(layer.state_dict() for layer in layers))


def test_settings_may_be_tensors_that_change():
    momentum, ours, theirs = torch.tensor(0.1), torch.ones(2, 4), torch.ones(2, 4)
    for _ in range(2):
        NF.batch_norm(sample(), *ours, training=True, momentum=momentum)
        F.batch_norm(sample(), *theirs, training=True, momentum=momentum)
        momentum.add_(0.5)
    assert_close(ours, theirs)


NAN, INF = math.nan, math.inf

# Two channels' batches, then the running means, variances and count that they leave.
RUNNING = {
    "blend": (0.5, [[[0, 2], [4, 8]]], ([0.5, 3], [1.5, 4.5], 1)),
    "average": (None, [[[0, 2], [4, 8]], [[2, 4], [0, 0]]], ([2, 3], [2, 4], 2)),
    "one value": (0.5, [[[2], [4]]], ([1, 2], [1, 1], 1)),
    "no values": (0.5, [[[], []]], ([0, 0], [1, 1], 0)),
    "no values in an average": (None, [[[], []], [[0, 2], [4, 8]]], ([1, 6], [2, 8], 1)),
    "one bad channel": (0.5, [[[NAN, 2], [4, 8]]], ([0, 3], [1, 4.5], 1)),
    "an infinity": (0.5, [[[0, 2], [INF, 8]]], ([0.5, 0], [1.5, 1], 1)),
    "a bad batch in an average": (
        None,
        [[[NAN, 2], [0, 0]], [[99, 101], [4, 8]]],
        ([100, 6], [2, 8], 1),
    ),
    "no momentum": (0.0, [[[0, 2], [4, 8]]], ([0, 0], [1, 1], 1)),
}


@pytest.mark.parametrize("case", RUNNING)
def test_the_rule_for_running_statistics(case, route):
    momentum, batches, expected = RUNNING[case]
    layer = nt.BatchNorm1d(2, momentum=momentum)
    for batch in batches:
        # A masked position lets a batch have one value.
        x = F.pad(torch.tensor([batch], dtype=torch.float32), (0, 2))
        layer(x, mask=torch.arange(x.size(2)) < x.size(2) - 2)
    assert tuple(buffer.tolist() for buffer in layer.buffers()) == expected
