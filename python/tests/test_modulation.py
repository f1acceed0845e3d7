"""Layer, RMS and group norm with a scale, a shift, an axis, a weight offset and an add."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import normkit.torch as nt
import normkit.torch.functional as NF
from reference import DTYPES, assert_within, channels_last

# x's shape, the normalised axis, and the shapes that a scale, a shift and a gate take.
SHAPES = {
    "by sample": ((3, 5, 8), -1, [(3, 1, 8)] * 3),
    "by token": ((3, 5, 8), -1, [(3, 5, 8)] * 3),
    "mixed": ((3, 5, 8), -1, [(8,), (3, 5, 8), (3, 1, 8)]),
    "by position": ((3, 5, 8), -1, [(5, 8), (3, 5, 1), ()]),
    "channels": ((3, 8, 4, 5), 1, [(3, 8, 1, 1), (3, 8, 4, 5), (8, 1, 1)]),
    "middle": ((3, 4, 8, 5), -2, [(3, 1, 8, 1)] * 3),
}


def tensors_for(shapes, dtype, arrange=lambda x: x):
    shape, axis, (scale, shift, gate) = SHAPES[shapes]
    sizes = dict.fromkeys(("x", "branch", "residual"), shape)
    sizes |= {"weight": (8,), "bias": (8,), "scale": scale, "shift": shift, "gate": gate}
    found = {name: torch.randn(size).to(dtype) for name, size in sizes.items()}
    # As in a model, the scale is a slice of a wider tensor.
    found["scale"] = torch.cat([found["scale"]] * 2, -1)[..., : scale[-1]]
    return {**found, "x": arrange(found["x"])}, axis


def ours(kind, axis, x, weight, bias, branch=None, **keywords):
    arguments = (8, weight, bias, 1e-5) if kind == "layer" else (8, weight, 1e-5)
    keywords |= {"axis": None if axis == -1 else axis, "weight_offset": 1.0, "activation": "tanh"}
    if branch is None:
        return getattr(NF, f"{kind}_norm")(x, *arguments, **keywords), x
    return getattr(NF, f"add_{kind}_norm")(x, branch, *arguments, **keywords)


def formula(kind, axis, total, weight, bias, scale, shift, residual):
    moved = total.movedim(axis, -1)
    if kind == "layer":
        z = F.layer_norm(moved, (8,), weight + 1, bias, 1e-5)
    else:
        z = F.rms_norm(moved, (8,), weight + 1, 1e-5)
    return torch.tanh(z.movedim(-1, axis) * (1 + scale) + shift + residual)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_outputs_and_gradients(kind, shapes, adds, dtype, route):
    for arrange in (lambda x: x, channels_last):
        given, axis = tensors_for(shapes, dtype, arrange)
        if not adds:
            del given["branch"], given["gate"]
        given = {name: tensor.requires_grad_() for name, tensor in given.items()}
        y, total = ours(kind, axis, **given)

        exact = {name: t.detach().double().requires_grad_() for name, t in given.items()}
        rest = dict(exact)
        summed = rest.pop("x") + (rest.pop("gate") * rest.pop("branch") if adds else 0)
        assert_within(total, summed.detach(), 10)
        # y is the norm of the total as it was rounded.
        summed = summed + (total.detach().double() - summed.detach())
        expected = formula(kind, axis, summed, **rest)
        assert y.dtype == total.dtype == dtype
        assert_within(y, expected.detach(), 10)
        if axis == 1:
            assert y.stride() == given["x"].stride()

        names = [name for name in given if name != "bias" or kind == "layer"]
        dy, dtotal = torch.randn(2, *y.shape).to(dtype)
        found = torch.autograd.grad((y, total), [given[name] for name in names], (dy, dtotal))
        wanted = torch.autograd.grad(
            (expected, summed), [exact[name] for name in names], (dy.double(), dtotal.double())
        )
        tolerance = 1e-12 if dtype == torch.float64 else max(1e-5, 4 * torch.finfo(dtype).eps)
        for name, ours_, theirs in zip(names, found, wanted, strict=True):
            assert ours_.dtype == dtype, name
            terms = max(float(theirs.abs().max()), (y.numel() / theirs.numel()) ** 0.5)
            assert (ours_ - theirs).abs().max() <= tolerance * terms, name


@pytest.mark.parametrize("shapes", SHAPES)
def test_the_engine_takes_them_all(shapes, engine_only):
    given, axis = tensors_for(shapes, torch.float32)
    y, _ = ours("layer", axis, **{name: t.requires_grad_() for name, t in given.items()})
    y.sum().backward()
    assert all(tensor.grad.shape == tensor.shape for tensor in given.values())


@pytest.mark.parametrize("shapes", ["by sample", "channels"])
def test_second_derivatives(shapes):
    given, axis = tensors_for(shapes, torch.float64)

    def run(*tensors):
        return ours("layer", axis, **dict(zip(given, tensors, strict=True)))

    tensors = [tensor.clone().requires_grad_() for tensor in given.values()]
    assert torch.autograd.gradcheck(run, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, tensors, fast_mode=True)


@pytest.mark.parametrize("only", ["x", "branch", "gate", "weight", "scale", "shift"])
def test_one_gradient_and_one_output(only):
    given, axis = tensors_for("by sample", torch.float64)

    def run(tensor):
        return ours("rms", axis, **{**given, only: tensor})

    y, total = run(given[only].clone().requires_grad_())
    assert y.requires_grad
    assert total.requires_grad == (only in ("x", "branch", "gate"))
    assert torch.autograd.gradcheck(run, given[only].clone().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("arrange", [lambda x: x, channels_last])
@pytest.mark.parametrize("shape", [(3, 4, 1, 1), (4, 1, 1), (3, 1, 1, 1), (3, 4, 5, 5)], ids=str)
def test_group_norm(shape, arrange, route):
    layer = nt.GroupNorm(2, 4, activation="silu").double()
    x, scale, shift = arrange(torch.randn(3, 4, 5, 5)), torch.randn(shape), torch.randn(shape)
    x, scale, shift = (tensor.double().requires_grad_() for tensor in (x, scale, shift))
    found = layer(x, scale=scale, shift=shift)
    expected = F.silu(nn.GroupNorm.forward(layer, x) * (1 + scale) + shift)
    sources = (x, scale, shift, *layer.parameters())
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), sources) for y in (found, expected)))


def test_a_floor_in_place_of_eps(route):
    x = (torch.randn(3, 16) * torch.tensor([[1], [1e-3], [0]])).double().requires_grad_()
    found, expected = NF.rms_norm(x, 16, eps=0.025, eps_is_floor=True), 4 * F.normalize(x, eps=0.1)
    assert_close(found, expected)
    dy = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(y, x, dy) for y in (found, expected)))


def test_a_wider_scale_is_not_rounded(route):
    x, scale = torch.randn(2, 3, 8).bfloat16(), torch.randn(2, 3, 8)
    expected = F.rms_norm(x.double(), (8,), eps=0.0) * (1 + scale.double())
    assert_within(NF.rms_norm(x, 8, eps=0.0, scale=scale), expected, 10)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_layers(name):
    layer, x = getattr(nt, name)(8, axis=1, weight_offset=1.0), torch.randn(2, 8, 3)
    assert repr(layer).endswith("axis=1, weight_offset=1.0)")
    stream = io.BytesIO()
    torch.save(layer, stream)
    stream.seek(0)
    layer, plain = torch.load(stream, weights_only=False), getattr(nn, name)(8)
    assert_close(layer(x), plain(x.mT).mT)
    assert_close(layer(x, branch=x.sin()), (plain((x + x.sin()).mT).mT, x + x.sin()))
    assert_close(getattr(nt, name)(8)(x, axis=1, weight_offset=1.0), 2 * layer(x))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scale": torch.ones(2, 8)}, "scale: "),
        ({"shift": torch.ones(1, 2, 3, 8)}, "shift: "),
        ({"shift": torch.ones(8).long()}, "shift: "),
        ({"scale": 2.0}, "scale: expected a tensor"),
        ({"branch": torch.ones(8)}, "branch: "),
        ({"gate": torch.ones(8)}, "branch: "),
        ({"axis": 3}, "axis: "),
        ({"axis": 1}, "normalized_shape: "),
    ],
)
def test_bad_calls(keywords, message, route):
    with pytest.raises((TypeError, ValueError), match=message):
        nt.LayerNorm(8)(torch.ones(2, 3, 8), **keywords)
