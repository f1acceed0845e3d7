"""The engine and PyTorch's operators agree, whichever of a norm's options a call leaves out."""

import contextlib
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch.functional as NF

SHAPE = (3, 6, 4, 6)
ACTIVATIONS = ["relu", "relu6", "leaky_relu", "elu", "silu", "gelu", "tanh", "hardswish"]


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def broadcasting(rng):
    return draw(*(rng.choice([1, size]) for size in SHAPE))


def row_norm(rng):
    kind, adds = rng.choice(["layer", "rms"]), rng.random() < 0.5
    size, axis = rng.choice([((6,), None), ((4, 6), None), ((6,), 1), ((4,), -2)])
    optional = {"weight": draw(*size), "weight_offset": 0.5}
    optional |= {"scale": broadcasting(rng), "shift": broadcasting(rng)}
    optional |= {"bias": draw(*size)} if kind == "layer" else {"eps_is_floor": True}
    needed = {"normalized_shape": size, "axis": axis}
    if adds:
        needed["branch"], optional["gate"] = draw(*SHAPE), broadcasting(rng)
    return getattr(NF, f"{'add_' * adds}{kind}_norm"), needed, optional


def channel_norm(rng):
    optional = {"weight": draw(6), "bias": draw(6), "mask": torch.rand(3, 1, 4, 6) < 0.7}
    running = {"running_mean": draw(6).detach(), "running_var": draw(6).detach().exp()}
    modulation = {"scale": draw(rng.choice([1, 3]), 6, 1, 1), "shift": draw(3, 6, 1, 1)}
    trains = rng.random() < 0.5
    return rng.choice(
        [
            (NF.batch_norm, {**running, "training": trains}, optional),
            (NF.instance_norm, {**running, "use_input_stats": trains}, optional),
            (NF.group_norm, {"num_groups": rng.choice([1, 2, 6])}, optional | modulation),
        ]
    )


def step(function, x, given, seeds, create_graph=False):
    leaves = [x, *(value for value in given.values() if getattr(value, "requires_grad", False))]
    outputs = function(x, **given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    dys = [*seeds[: len(outputs)]]
    return outputs, torch.autograd.grad(outputs, leaves, dys, create_graph=create_graph)


@pytest.mark.parametrize("norm", [row_norm, channel_norm])
def test_outputs_and_gradients(norm):
    rng = random.Random(0)
    for _ in range(150):
        function, given, optional = norm(rng)
        optional |= {"eps": 1.0, "residual": draw(*SHAPE), "activation": rng.choice(ACTIVATIONS)}
        given |= {name: value for name, value in optional.items() if rng.random() < 0.5}
        call = function, draw(*SHAPE), given, draw(2, *SHAPE).detach()
        expected, name = step(*call), f"{function.__name__} with {list(given)}"
        assert_close(step(*call, create_graph=True), expected, msg=name)
        # Any dispatch mode gets PyTorch's operators.
        with FlopCounterMode(display=False):
            assert_close(step(*call), expected, msg=name)


@pytest.mark.parametrize("empty", [{"offsets": [0, 0, 5]}, {"mask": torch.arange(5)[:, None] < 4}])
def test_an_empty_sample_adds_nothing_to_a_gradient_without_eps(empty):
    call = NF.group_norm, draw(5, 3), {"num_groups": 1, "weight": draw(3), "eps": 0.0, **empty}
    seeds = draw(1, 5, 3).detach()
    with FlopCounterMode(display=False):
        expected = step(*call, seeds)
    assert_close(step(*call, seeds), expected)


def test_the_total_alone_has_the_gradient_of_an_add():
    x, gate = torch.tensor([[torch.inf, 1, 2]], requires_grad=True), torch.ones(3) * 2
    branch = torch.ones(1, 3, requires_grad=True)
    _, total = NF.add_layer_norm(x, branch, 3, gate=gate)
    assert_close(torch.autograd.grad(total.sum(), (x, branch)), (torch.ones(1, 3), gate[None]))


@pytest.mark.parametrize("route", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_floor_whose_square_is_lost_is_refused(route):
    with route(), pytest.raises(ValueError, match="eps: expected a floor of at least 2e-19"):
        NF.rms_norm(torch.zeros(2, 3), 3, eps=1e-20, eps_is_floor=True)


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_vmap_takes_offsets_for_each_input():
    x, offsets = draw(2, 5, 3), torch.tensor([[0, 2, 5], [0, 3, 5]])

    def norm(x, offsets):
        return NF.instance_norm(x, offsets=offsets)

    assert_close(torch.vmap(norm)(x, offsets), torch.stack(list(map(norm, x, offsets))))
    offsets[1, 0] = 1
    with pytest.raises(RuntimeError, match="offsets: expected entries from 0"):
        torch.vmap(norm)(x, offsets)
    with pytest.raises(RuntimeError, match="offsets: expected entries from 0"):
        torch.func.grad(lambda x: norm(x, offsets[1]).sum())(x[1])


def test_no_channels_off_the_engine():
    with FlopCounterMode(display=False):
        y = NF.batch_norm(torch.ones(4, 0, 3), torch.ones(0), torch.ones(0), training=True)
    assert y.shape == (4, 0, 3)


@pytest.mark.parametrize("route", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_running_statistics_that_overlap_are_refused_unchanged(route):
    mean = torch.zeros(3)
    for variance in (mean, torch.ones(1).expand(3)):
        with route(), pytest.raises(ValueError, match="running_var: expected"):
            NF.batch_norm(torch.randn(4, 3), mean, variance, training=True)
    assert not mean.any()
