"""Seeded random calls through every interface, against the reference."""

import random

import pytest
import torch
from torch import nn

import normkit.torch.functional as NF
from reference import ACTIVATIONS, DTYPES, KINKS, Case, channels_last

KINDS = ["batch", "instance", "group", "layer", "rms", "folded"]


def draw_case(kind, dtype, rng):
    rows = kind in ("layer", "rms")
    packed = kind in ("group", "instance") and rng.random() < 0.25
    groups = rng.choice([1, 2, 3])
    shape = [rng.randint(2, 5), groups * rng.choice([1, 2, 5, 11])]
    if packed:
        shape[0] = rng.randint(1, 60)
    else:
        shape += [rng.randint(2, 9) for _ in range(rng.randint(kind == "instance", 3))]
    axes = rng.randint(1, len(shape))
    arrange = channels_last if rng.random() < 0.5 else torch.Tensor.contiguous
    parameter_type = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])

    def parameter(chance=0.8):
        values = torch.randn(shape[-axes:] if rows else shape[1]).to(parameter_type)
        return values if kind == "folded" or rng.random() < chance else None

    x = arrange((torch.randn(shape, dtype=torch.float64) + rng.choice([0, 3, 100])).to(dtype))
    case = Case(kind, x, axes if rows else groups, parameter(), activation=rng.choice(ACTIVATIONS))
    if kind != "rms":
        case.bias = parameter()
    if rng.random() < 0.5:
        case.residual = arrange(torch.randn(shape).to(dtype))
    if kind in ("batch", "instance") and rng.random() < 0.3:
        case.given = parameter(1), parameter(1).abs() + 0.5
    if packed:
        cuts = sorted(rng.randint(0, shape[0]) for _ in range(rng.randint(0, 4)))
        case.ragged["offsets"] = torch.tensor([0, *cuts, shape[0]])
    if not rows and rng.random() < 0.3:
        sizes = [1 if axis == 1 or rng.random() < 0.2 else size for axis, size in enumerate(shape)]
        case.ragged["mask"] = torch.rand(sizes) < 0.7
        x.masked_fill_(~case.ragged["mask"], torch.nan)
    return case


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
class TestRandomCalls:
    def test_engine(self, kind, dtype, engine_only):
        rng = random.Random(f"{kind} {dtype}")
        for _ in range(30):
            case = draw_case(kind, dtype, rng)
            case.check("torch")
            case.check("numpy")

    @pytest.mark.parametrize("route", ["decomposition"], indirect=True)
    def test_decomposition(self, kind, dtype, route):
        rng = random.Random(f"{dtype} {kind}")
        for _ in range(10):
            draw_case(kind, dtype, rng).check()


def test_instance_norm_of_one_channels_last_sample_has_the_right_gradient(engine_only):
    x, dy = torch.randn(2, 1, 4, 8, 8, dtype=torch.float64).unbind()

    def gradient(norm, arrange):
        leaf = arrange(x).requires_grad_()
        return torch.autograd.grad(norm(leaf), leaf, arrange(dy))

    expected = gradient(nn.functional.instance_norm, torch.clone)
    torch.testing.assert_close(gradient(NF.instance_norm, channels_last), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", [None, nn.LeakyReLU(0.3), "silu"], ids=str)
def test_first_and_second_derivatives_match_finite_differences(kind, activation):
    rows = kind in ("layer", "rms")
    shapes = [(2, 4, 3), (3 if rows else 4,), (3 if rows else 4,), (2, 4, 3)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ragged = {} if rows else {"mask": torch.tensor([[[1, 1, 0]], [[1, 1, 1]]]).bool()}
    case = Case(kind, inputs[0], 1 if rows else 2, ragged=ragged)

    def function(*inputs):
        return case.invoke(NF, lambda value: value, inputs, activation=activation)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    y, dy = function(*inputs), torch.randn(2, 4, 3, dtype=torch.float64)
    plain = torch.autograd.grad(y, inputs, dy, retain_graph=True, allow_unused=True)
    recorded = torch.autograd.grad(y, inputs, dy, create_graph=True, allow_unused=True)
    torch.testing.assert_close(recorded, plain)


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("module", [m for m, _ in ACTIVATIONS[1:]] + [nn.PReLU()], ids=str)
def test_slopes_at_kinks_are_pytorchs(module, with_residual, route):
    x = torch.tensor(KINKS).reshape(-1, 1).requires_grad_()
    residual = torch.zeros_like(x) if with_residual else None
    y = NF.folded_batch_norm(x, torch.ones(1), torch.zeros(1), activation=module, residual=residual)
    expected = module(x)
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x)
    )


def test_bits_do_not_depend_on_the_thread_count():
    case = Case("batch", channels_last(torch.randn(8, 24, 40, 40)), weight=torch.randn(24))
    dy, before, results = torch.randn_like(case.x), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(case.through_torch(dy))
    torch.set_num_threads(before)
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    torch.testing.assert_close(results[0], case.through_numpy(dy), rtol=0, atol=0)
