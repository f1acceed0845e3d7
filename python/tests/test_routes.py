"""The engine and PyTorch's operators agree, whichever of a norm's options a call leaves out."""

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
