"""Layer, RMS and group norm with an axis, modulation and an add, from NumPy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional as F

import normkit.numpy as nk

SHAPE = (3, 4, 5)


def leaves(**shapes):
    return {n: torch.randn(s, dtype=torch.float64, requires_grad=True) for n, s in shapes.items()}


def arrays(tensors):
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def assert_gradients(found, loss, tensors):
    for name, exact in zip(tensors, torch.autograd.grad(loss, [*tensors.values()]), strict=True):
        assert getattr(found, f"d{name}").shape == exact.shape
        assert_allclose(getattr(found, f"d{name}"), exact, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize(
    "spread", [(5,), (4, 1), (3, 1, 5), (3, 4, 1), SHAPE, (4, 5), (3, 1, 1), ()]
)
def test_the_add_and_modulation_for_any_way_to_broadcast(kind, axis, spread):
    along = -1 if axis is None else axis
    size = SHAPE[along]
    t = leaves(x=SHAPE, branch=SHAPE, weight=size, gate=spread, scale=spread, shift=spread)
    total = t["x"] + t["gate"] * t["branch"]
    xh = getattr(F, f"{kind}_norm")(total.movedim(along, -1), (size,), t["weight"] + 1, eps=1e-3)
    y = F.silu(xh.movedim(-1, along) * (1 + t["scale"]) + t["shift"])

    saved, (dy, dtotal) = nk.Saved(), torch.randn(2, *SHAPE, dtype=torch.float64)
    options = {"eps": 1e-3, "axis": axis, "weight_offset": 1, "activation": "silu", "saved": saved}
    found = getattr(nk, f"add_{kind}_norm")(normalized_shape=size, **arrays(t), **options)
    assert_allclose(found, [y.detach(), total.detach()], atol=1e-12)
    gradients = nk.backward(saved, dy.numpy(), dtotal=dtotal.numpy())
    assert_gradients(gradients, (y * dy + total * dtotal).sum(), t)
    assert len(gradients) == 5


@pytest.mark.parametrize("spread", [(3, 4, 1), (4, 1), (3, 1, 1)])
def test_group_norm_takes_a_scale_and_a_shift(spread):
    t, saved = leaves(x=SHAPE, weight=4, bias=4, scale=spread, shift=spread), nk.Saved()
    y = F.group_norm(t["x"], 2, t["weight"], t["bias"]) * (1 + t["scale"]) + t["shift"]
    assert_allclose(nk.group_norm(num_groups=2, saved=saved, **arrays(t)), y.detach(), atol=1e-12)
    assert_gradients(nk.backward(saved, y.detach().numpy()), y.square().sum() / 2, t)


def test_slices_of_a_wider_array_and_channels_last_memory():
    x = torch.randn(2, 5, 5, 8).numpy().transpose(0, 3, 1, 2)
    scale, shift = np.split(torch.randn(2, 16, 1, 1).numpy(), 2, 1)
    y = nk.rms_norm(x, 8, axis=1, scale=scale, shift=shift)
    assert y.strides == x.strides
    expected = nk.rms_norm(np.ascontiguousarray(x), 8, axis=1) * (1 + scale) + shift
    assert_allclose(y, expected, atol=1e-5)


def test_y_is_the_norm_of_the_total_as_it_was_stored():
    x, branch = torch.randn(2, 6, 32).half().numpy()
    y, total = nk.add_rms_norm(x, branch, 32)
    assert_array_equal(total, x + branch)
    assert_array_equal(y, nk.rms_norm(total, 32))


def test_eps_as_a_floor_normalises_to_unit_length():
    x = np.array([[3.0, 4.0], [3e-3, 4e-3]])
    y = nk.rms_norm(x, 2, eps=1 / np.sqrt(2), eps_is_floor=True) / np.sqrt(2)
    assert_allclose(y, [[0.6, 0.8], [3e-3, 4e-3]])


X = np.ones(SHAPE, np.float32)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: nk.layer_norm(X, 5, axis=1), "normalized_shape"),
        (lambda: nk.layer_norm(X, 5, axis=3), "axis"),
        (lambda: nk.layer_norm(X, 5, scale=np.ones(4)), "scale"),
        (lambda: nk.rms_norm(X, 5, weight_offset=np.nan), "weight_offset"),
        (lambda: nk.add_rms_norm(X, None, 5), "branch"),
        (lambda: nk.add_rms_norm(X, X[0], 5), "branch"),
        (lambda: nk.group_norm(X, 2, shift=X), "shift"),
    ],
)
def test_bad_calls_name_their_argument(call, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: expected"):
        call()


@pytest.mark.parametrize("shape", [SHAPE, (1, 4, 5), (3, 1, 1)])
def test_a_wide_scale_is_not_rounded_to_a_half_type(shape):
    x, scale = (
        np.random.default_rng(0).normal(size=SHAPE).astype(np.float16),
        np.full(shape, -0.999),
    )
    expected = nk.layer_norm(x.astype(float), 5, scale=scale)
    assert_allclose(nk.layer_norm(x, 5, scale=scale), expected, rtol=2e-3, atol=1e-7)
