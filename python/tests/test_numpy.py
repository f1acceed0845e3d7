"""What only the NumPy interface has: odd arrays, `out`, a channel axis and folding."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional as F

import normkit.numpy as nk
import normkit.torch.functional as NF


def normal(*shape, dtype=np.float32):
    return torch.randn(shape).numpy().astype(dtype)


def misaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    return np.broadcast_to(array, array.shape)


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


DISGUISES = [
    np.asfortranarray,
    misaligned,
    in_records,
    lambda array: array.astype(array.dtype.newbyteorder()),
    lambda array: np.flip(np.flip(array).copy()),
    lambda array: np.repeat(array, 2, -1)[..., ::2],
]


def step(x, weight, mean, variance, dy, out=None):
    saved = nk.Saved()
    y = nk.batch_norm(x, mean, variance, weight, training=True, out=out, saved=saved)
    return y, mean, variance, *nk.backward(saved, dy)[:2]


@pytest.mark.parametrize("disguise", DISGUISES)
def test_odd_arrays_work_as_inputs_state_and_outputs(disguise):
    arrays = normal(3, 4, 5), normal(4), normal(4), normal(4) ** 2, normal(3, 4, 5), normal(3, 4, 5)
    odd = [disguise(array.copy()) for array in arrays]
    found = step(*odd)
    assert found[0] is odd[-1]
    for ours, expected in zip(found, step(*arrays), strict=True):
        assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)


def test_lists_and_read_only_inputs_work():
    y = nk.batch_norm([[3]], [1], [4], read_only(np.float32([-0.5])), [0.25], eps=0)
    assert (y.tolist(), y.dtype) == ([[-0.25]], np.float64)


@pytest.mark.parametrize("axis", [1, 2, 3, -1])
def test_any_axis_can_hold_the_channels(axis):
    x, weight, mask = normal(2, 6, 3, 5), normal(6), normal(2, 1, 3, 5) > -1
    moved, moved_mask = (np.ascontiguousarray(np.moveaxis(a, 1, axis)) for a in (x, mask))
    y = nk.group_norm(moved, 3, weight, mask=moved_mask, channel_axis=axis)
    assert_allclose(np.moveaxis(y, axis, 1), nk.group_norm(x, 3, weight, mask=mask), atol=1e-5)
    assert y.flags.c_contiguous or axis == 2


@pytest.mark.parametrize("first", [0, 2, 4, 5])
def test_out_may_share_a_matrix_with_the_input(first):
    matrix, dy, plain, saved = normal(7, 10), normal(7, 4), nk.Saved(), nk.Saved()
    expected = matrix.copy()
    expected[:, first : first + 4] = nk.layer_norm(matrix[:, :4].copy(), 4, saved=plain)
    nk.layer_norm(matrix[:, :4], 4, out=matrix[:, first : first + 4], saved=saved)
    assert_array_equal(matrix, expected)
    dx = nk.backward(plain, dy).dx
    assert nk.backward(saved, dy, out=dy).dx is dy
    assert_array_equal(dy, dx)


def test_out_may_be_the_residual():
    x, residual = normal(2, 5, 8)
    expected = nk.rms_norm(x, 8, residual=residual)
    assert_array_equal(nk.rms_norm(x, 8, residual=residual, out=residual), expected)


def test_only_wanted_gradients_are_returned():
    saved, x, slopes = nk.Saved(), normal(5, 3), normal(3)
    nk.folded_batch_norm(x, np.ones(3), np.zeros(3), activation=("prelu", slopes), saved=saved)
    found = nk.backward(saved, np.ones_like(x), wanted=["dslopes", "dresidual"])
    assert found[:4] == (None,) * 4
    assert_allclose(found.dslopes, np.minimum(x, 0).sum(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (("clamped_relu", 0.5), lambda z: z.clip(0, 0.5)),
        (("hardsigmoid", 0.2, 0.4), lambda z: (0.2 * z + 0.4).clip(0, 1)),
    ],
)
def test_activation_settings(activation, formula):
    x = 3 * normal(40, 1)
    assert_allclose(nk.folded_batch_norm(x, [1], [0], activation=activation), formula(x), atol=1e-6)


def test_sparse_noise_is_seeded_and_backward_uses_the_same_draws():
    x, saved = normal(9, 3, dtype=np.float64), nk.Saved()

    def noisy(seed, **options):
        return nk.sparse_batch_norm(
            x, None, None, np.ones(3), None, True, noise=0.3, seed=seed, **options
        )

    y = noisy(7, saved=saved)
    assert_array_equal(y, noisy(7))
    assert not np.array_equal(noisy(None), noisy(None))
    assert_allclose(nk.backward(saved, x).dweight, (x * y).sum(0))


def test_sparse_momentum_weights_the_old_value():
    mean, variance = np.zeros(1), np.ones(1)
    y = nk.sparse_batch_norm([[0], [2]], mean, variance, training=True, eps=0, leakiness=0.5)
    assert_allclose([*y.flat, *mean, *variance], [-0.5, 1, 0.01, 1.01])


def test_the_folded_form_equals_evaluation():
    x, layer = normal(2, 4, 3), (normal(4), normal(4) ** 2 + 1, normal(4), normal(4))
    pair = nk.fold(*layer)
    assert_allclose(nk.folded_batch_norm(x, *pair), nk.batch_norm(x, *layer), atol=1e-5)
    assert_allclose(NF.scale_and_offset(*map(torch.from_numpy, layer)), pair, atol=1e-6)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("layout", ["output_first", "output_last", "transposed"])
@pytest.mark.parametrize("with_bias", [False, True])
def test_folding_into_a_convolution_keeps_its_output(layout, groups, with_bias):
    def convolve(weight, bias):
        weight = torch.from_numpy(weight)
        weight = weight.permute(3, 2, 0, 1) if layout == "output_last" else weight
        operator = F.conv_transpose2d if layout == "transposed" else F.conv2d
        return operator(x, weight, bias if bias is None else torch.from_numpy(bias), groups=groups)

    x, bias = torch.randn(2, 4, 5, 5), normal(4) if with_bias else None
    weight = (
        normal(3, 3, 4 // groups, 4) if layout == "output_last" else normal(4, 4 // groups, 3, 3)
    )
    layer = normal(4), normal(4) ** 2 + 1, np.float32([1, 2, 3, 4]), normal(4)
    folded = nk.fold_into_weights(*nk.fold(*layer), weight, bias, layout=layout, groups=groups)
    assert_allclose(
        convolve(*folded), nk.batch_norm(convolve(weight, bias).numpy(), *layer), atol=1e-4
    )


X = np.ones((2, 4, 3), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X.astype(np.int32)}, "x: .* found int32"),
        ({"x": np.ma.array(X)}, "x: .* found a masked array"),
        ({"running_var": [1.0] * 4}, "running_var: expected a NumPy array, found list"),
        ({"running_var": read_only(np.ones(4))}, "running_var: .* read-only"),
        ({"running_var": np.ones(1)}, "running_var: expected 4 values, found 1"),
        ({"out": read_only(X)}, "out: .* read-only"),
        ({"out": X.astype(np.float64)}, "out: .* found float64"),
        ({"out": np.ones((2, 4), np.float32)}, r"out: .* \[2, 4, 3\], found \[2, 4\]"),
        ({"residual": X.astype(np.float16)}, "residual: .* found float16"),
        ({"mask": [1, 0, 1]}, "mask: expected booleans, found int64"),
        ({"channel_axis": 3}, "channel_axis: .* found 3"),
        ({"eps": "small"}, "eps: expected a number, found 'small'"),
        ({"activation": ("elu",)}, "activation: expected"),
        ({"activation": ("prelu", [1, 2])}, "slopes: .* found 2"),
        ({"saved": []}, "saved: expected a Saved, found list"),
    ],
)
def test_bad_calls_change_nothing(options, message):
    mean, variance, out = np.zeros(4), np.ones(4), np.full_like(X, 7)
    call = {"x": X, "running_mean": mean, "running_var": variance, "out": out} | options
    with pytest.raises((ValueError, TypeError), match=message):
        nk.batch_norm(**call, training=True)
    assert (mean.tolist(), variance.tolist(), set(out.flat)) == ([0] * 4, [1] * 4, {7})


def test_bad_backward_and_folding_calls():
    saved = nk.Saved()
    with pytest.raises(ValueError, match="saved: expected"):
        nk.backward(saved, X)
    nk.layer_norm(X, 3, saved=saved)
    with pytest.raises(ValueError, match=r"dy: expected the shape \[2, 4, 3\], found \[4, 3\]"):
        nk.backward(saved, X[0])
    with pytest.raises(ValueError, match="wanted: expected"):
        nk.backward(saved, X, wanted=["dgamma"])
    with pytest.raises(ValueError, match="scale: expected 2 values, found 3"):
        nk.fold_into_weights([1, 1, 1], [0, 0, 0], X)


def test_running_statistics_may_interleave_but_not_overlap():
    x, both = normal(5, 4), np.ones(8, np.float32)
    for mean, variance in [(both[:4], both[3::-1]), (both[:4], both[1::2]), (both[::2], both[2:6])]:
        with pytest.raises(ValueError, match="running_var: expected memory of its own"):
            nk.batch_norm(x, mean, variance, training=True)
    assert (both == 1).all()
    nk.batch_norm(x, both[::2], both[::-2], training=True, momentum=1.0)
    assert_allclose([both[::2], both[::-2]], [x.mean(0), x.var(0, ddof=1)], atol=1e-6)
