"""Inputs that have broken other implementations."""

import os

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import normkit.torch as nt
import normkit.torch.functional as NF
from conftest import Watching
from reference import ACTIVATIONS, Case, channels_last

RELU = ACTIVATIONS[1]


@pytest.fixture(
    params=[("engine", "torch"), ("decomposition", "torch"), ("engine", "numpy")], ids="-".join
)
def check(request):
    """Checks a case on one of the three ways to run it, and returns y and the gradients."""
    route, interface = request.param

    def run(*args, **kwargs):
        if route == "engine":
            return Case(*args, **kwargs).check(interface)
        with Watching():
            return Case(*args, **kwargs).check(interface)

    return run


def assert_rounds_to(found, expected, digits=5):
    assert_close(found.flatten().float(), tensor(expected), rtol=0, atol=10.0**-digits)


def test_cancellation(check):
    y, _ = check("layer", torch.arange(40000.0, 40004.0))
    assert_rounds_to(y, [-1.34164, -0.44721, 0.44721, 1.34164])


def test_rounded_mean(check):
    y, _ = check("layer", (10000 + 0.001 * torch.arange(16).double()).float())
    assert_rounds_to(y[0], [-1.3313], digits=4)


def test_constant_data(check):
    y, _ = check("batch", (1e10 + 1e5 * torch.randn(1, 5, 1, 1)).repeat(1, 1, 10, 10))
    assert not y.any()


def test_one_value(check):
    y, found = check("layer", tensor([1e6]), 1, tensor([2.0]), tensor([3.0]), dy=tensor([1.0]))
    assert [value.item() for value in (y, *found[:3])] == [3, 0, 0, 1]


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
def test_long_sums(arrange):
    x = arrange(torch.rand(1, 8, 128, 128, 160))
    variance, mean = torch.var_mean(x.double(), correction=0)
    expected = x.double().sub_(mean).div_((variance + 1e-5).sqrt())
    assert expected.sub_(NF.group_norm(x, 1)).abs_().max() < 1e-5


def test_channels_last_groups_with_a_large_mean(check):
    check("group", channels_last(100 + 0.01 * torch.randn(2, 32, 16, 16)), 4)


def test_place_of_eps(check):
    y, _ = check("layer", tensor([[-0.001, 0.001], [0, 0]]), dy=torch.randn(2, 2))
    assert_rounds_to(y, [-0.30151, 0.30151, 0, 0])


@pytest.mark.parametrize("activation", [module for module, _ in ACTIVATIONS], ids=str)
def test_nan_passes_through_every_activation(activation, route):
    layer = nt.BatchNorm2d(3, activation=activation).eval()
    assert layer(torch.full((2, 3, 5, 5), torch.nan)).isnan().all()


def test_overflow_is_never_finite_and_wrong(route):
    y = NF.layer_norm(tensor([3e30, -3e30]), 2)
    assert y.isnan().all() or y.tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize(("pair", "expected"), [([0, 1], [-1, 1]), ([900, -900], [1, -1])])
def test_half_counts_and_squares(check, pair, expected):
    y, _ = check("group", tensor(pair).half().repeat(1, 64, 64, 32), 4)
    assert (y.reshape(-1, 2) == tensor(expected)).all()


def test_statistics_are_not_narrowed(check):
    y, _ = check("batch", tensor([[1000.0]]).half(), given=(tensor([0.0]), tensor([1e6])))
    assert y.item() == 1


def test_many_rows_and_odd_volumes(check):
    check("layer", torch.randn(65537, 8))
    check("group", torch.randn(1, 5, 41, 41, 41))


def test_offsets_past_32_bits():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30:
        pytest.skip("needs a machine with 12 GB of memory")
    x = torch.randn(512).half().repeat(4194305, 1)
    expected = NF.sparse_batch_norm(x[:1], torch.ones(512), torch.ones(512))
    NF.sparse_batch_norm(x, torch.ones(512), torch.ones(512), out=x)
    assert torch.equal(x[:1], expected)
    assert torch.equal(x[-1:], expected)


def test_vector_tails(check):
    check("rms", torch.randn(7, 769).half())


def test_tensors_that_start_one_element_in(check):
    x, weight, dy = (
        torch.randn(71)[1:].view(2, 35),
        torch.randn(36)[1:],
        torch.randn(71)[1:].view(2, 35),
    )
    shifted = check("layer", x, 1, weight, dy=dy)
    assert_close(
        shifted, check("layer", x.clone(), 1, weight.clone(), dy=dy.clone()), rtol=0, atol=0
    )


def test_mixed_layouts(check):
    x, other = torch.randn(2, 2, 3, 4, 5)
    check("batch", x, dy=channels_last(other), residual=channels_last(other))
    check("batch", channels_last(x), dy=other, residual=other)
    check("batch", x, weight=torch.randn(3), dy=torch.ones(()).expand(x.shape))


def test_last_partial_block(check):
    dy = torch.zeros(1025, 32)
    dy[-1] = 1
    _, found = check("layer", torch.randn(1025, 32), 1, torch.ones(32), torch.zeros(32), dy=dy)
    assert (found[2] == 1).all()


def test_infinity_does_not_poison_running_statistics(route):
    layer, x = nt.BatchNorm1d(2), torch.randn(4, 2).half()
    bad = x.clone()
    bad[1, 0] = torch.inf
    y = layer(bad)
    assert not y[:, 0].isfinite().any()
    assert y[:, 1].isfinite().all()
    assert (layer.running_mean[0], layer.running_var[0]) == (0, 1)
    layer(x)
    assert torch.cat([layer.running_mean, layer.running_var]).isfinite().all()


@pytest.mark.parametrize("padding", [0.0, torch.nan])
def test_padding(check, padding):
    x = tensor([[[1, 2, 3, padding, padding, padding]]])
    y, found = check("group", x, ragged={"mask": torch.arange(6).view(1, 1, 6) < 3})
    assert_rounds_to(y, [-1.22474, 0, 1.22474, 0, 0, 0])
    assert not found[0][..., 3:].any()


def test_sign_of_gamma(check):
    given = tensor([1.0]), tensor([4.0])
    y, _ = check("batch", tensor([[3.0]]), 1, tensor([-0.5]), tensor([0.25]), given=given)
    assert_rounds_to(y, [-0.25])
    _, found = check("batch", torch.randn(8, 2), 1, torch.zeros(2), torch.ones(2), activation=RELU)
    assert found[1].all()
