"""A bad call names its argument and changes nothing."""

import copy
import math

import pytest
import torch
from torch import nn, ones, tensor
from torch.testing import assert_close

import normkit.torch as nt
import normkit.torch.functional as NF

X, MATRIX = torch.arange(24.0).view(2, 4, 3), torch.arange(24.0).view(6, 4)
ERRORS = (ValueError, TypeError, RuntimeError)


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * x


def batch(**options):
    return nt.BatchNorm1d(4, **options)


def instance():
    return nt.InstanceNorm1d(4, track_running_stats=True)


def changed(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def data(**attributes):
    return changed(nt.DataNorm(4), **attributes)


LAYER_CALLS = [
    (batch(), ones(2, 5, 3), {}, "weight: expected 5 values, found 4"),
    (changed(batch(), running_mean=ones(1)), X, {}, "running_mean: expected 4 values, found 1"),
    (changed(batch(), running_var=ones(1)), X, {}, "running_var: expected 4 values, found 1"),
    (changed(batch(), running_var=None), X, {}, "running_var: .* found None"),
    (changed(batch(), running_var=ones(4).long()), X, {}, "running_var: .* found torch.int64"),
    (batch(eps=-1.0), X, {}, "eps: .* found -1"),
    (batch(eps=math.nan), X, {}, "eps: .* found (NaN|nan)"),
    (batch(momentum=1.5), X, {}, "momentum: expected 0 to 1, found 1.5"),
    (batch(), X.long(), {}, "x: .* found torch.int64"),
    (batch(), X.cfloat(), {}, "x: .* found torch.complex64"),
    (batch(), X.tolist(), {}, "x: expected a tensor, found list"),
    (batch(), X.to("meta"), {}, "weight: expected the device of x, meta, found cpu"),
    (batch(), X[None], {}, "expected 2D or 3D input"),
    (batch(), ones(1, 4), {}, "Expected more than 1 value per channel"),
    (batch(), X, {"residual": ones(2, 4, 1)}, r"residual: .* \[2, 4, 3\], found \[2, 4, 1\]"),
    (batch(), X, {"residual": X.long()}, "residual: .* found torch.int64"),
    (batch(), X, {"residual": X.to("meta")}, "residual: expected the device of x"),
    (batch(), X, {"mask": X > 0}, r"mask: .* to \[2, 1, 3\], found \[2, 4, 3\]"),
    (batch(), X, {"mask": ones(2, 3).bool()}, r"mask: .* found \[2, 3\]"),
    (batch(), X, {"mask": ones(2, 1, 3)}, "mask: .* found torch.float32"),
    (batch(activation=nn.PReLU(3)), X, {}, "slopes: expected 4 values, found 3"),
    (batch(activation=nn.LeakyReLU(math.nan)), X, {}, "activation: expected finite"),
    (instance(), ones(2, 4, 1), {}, "Expected more than 1 spatial element"),
    (instance(), MATRIX, {"offsets": [0, 4, 2, 6]}, "offsets: .*never decrease"),
    (instance(), MATRIX, {"offsets": [1, 6]}, "offsets: expected"),
    (instance(), MATRIX, {"offsets": [0, 7]}, "offsets: .*row count"),
    (instance(), MATRIX, {"offsets": [0, -1, 6]}, "offsets: expected"),
    (instance(), MATRIX, {"offsets": tensor([0.0, 6])}, "offsets: .* found torch.float32"),
    (instance(), MATRIX, {"offsets": tensor([[0, 6]])}, "offsets: expected 1 axis"),
    (instance(), X, {"offsets": [0, 2]}, "2 axes"),
    (nt.GroupNorm(3, 6, affine=False), X, {}, "groups: .* divisor of the 4 channels, found 3"),
    (nt.GroupNorm(4, 4), ones(1, 4), {}, "Expected more than 1 value per channel"),
    (nt.GroupNorm(1, 4), ones(4), {}, "x: expected at least 2 axes"),
    (nt.LayerNorm(4), X, {}, r"normalized_shape: .* \[2, 4, 3\], found \[4\]"),
    (changed(nt.RMSNorm([4, 3]), weight=nn.Parameter(ones(3, 4))), X, {}, r"weight: .* \[4, 3\]"),
    (nt.SparseBatchNorm(4), X, {}, "x: expected 2 axes"),
    (nt.SparseBatchNorm(4), object(), {}, "input: .* found object"),
    (nt.SparseBatchNorm(4), MATRIX, {"out": ones(6, 5)}, r"out: .* \[6, 4\], found \[6, 5\]"),
    (nt.SparseBatchNorm(4), MATRIX, {"out": ones(6, 4).half()}, "out: .* found torch.float16"),
    (nt.SparseBatchNorm(4), MATRIX, {"out": ones(6, 4).requires_grad_()}, "out: .* a leaf"),
    (nt.SparseBatchNorm(4), MATRIX, {"out": ones(4).expand(6, 4)}, "out: .* not overlap"),
    (data(), ones(2, 5), {}, "batch_size: expected 5 values, found 4"),
    (data(), ones(1, 4, 1, 1, 1, 1), {}, "2 to 5 axes"),
    (data(slot_dim=2), X, {}, "2 axes"),
    (data(slot_dim=3), MATRIX, {}, "slot_dim: .* found 3"),
    (data(decay=2.0), MATRIX, {}, "decay: expected 0 to 1, found 2"),
    (data(eps=0.01), MATRIX, {}, "eps: expected 0 to 0.001"),
    (data(batch_size=torch.zeros(4).double()), MATRIX, {}, "batch_size: .*above 0"),
    (data(batch_square_sum=-ones(4).double()), MATRIX, {}, "batch_square_sum: .*above 0"),
    (data(batch_sum=ones(4)), MATRIX, {}, "batch_sum: .*float64, found torch.float32"),
]


@pytest.mark.parametrize(
    ("layer", "x", "options", "message"), LAYER_CALLS, ids=lambda v: v if isinstance(v, str) else ""
)
def test_layers_refuse_and_keep_their_state(layer, x, options, message, route):
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ERRORS, match=message):
        layer(x, **options)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert "out" not in options or (options["out"] == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NF.batch_norm(X, None, None), "running_mean: .* found None"),
        (lambda: NF.batch_norm(X, ones(4), ones(4), training=True, momentum=None), "momentum"),
        (lambda: NF.group_norm(X, 0), "groups: .* found 0"),
        (lambda: NF.group_norm(X, -2), "groups: .* found -2"),
        (lambda: NF.layer_norm(X, []), "normalized_shape"),
        (lambda: NF.layer_norm(X, 3, [1.0] * 3), "weight: expected a tensor, found list"),
        (lambda: NF.folded_batch_norm(X, ones(3), ones(4)), "scale: expected 4 values, found 3"),
        (lambda: NF.scale_and_offset(ones(3), ones(4)), "running_var: expected 3 values, found 4"),
        (lambda: batch(activation="mish"), "activation: expected one of .* found 'mish'"),
        (lambda: batch(activation=nn.Mish()), r"activation: .* found Mish\(\)"),
        (lambda: batch(activation=Doubled()), r"activation: .* found Doubled\(\)"),
        (lambda: batch(activation=nn.ReLU), "activation: .* an instance"),
        (lambda: batch(activation=nn.Hardtanh()), "activation: .* min_val is 0"),
        (lambda: nt.SparseBatchNorm(4, leakiness=2), "leakiness: expected 0 to 1, found 2"),
        (lambda: nt.SparseBatchNorm(4, momentum=-1), "momentum: expected 0 to 1, found -1"),
        (lambda: nt.SparseBatchNorm(4, noise=-1), "noise: .* found -1"),
        (lambda: nt.DataNorm(4, slot_dim=3), "slot_dim: .* found 3"),
        (lambda: nt.DataNorm(4, eps=0.1), "eps: .* found 0.1"),
    ],
)
def test_functions_and_constructors_refuse(call, message, route):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_running_statistics_must_have_memory_of_their_own():
    shared = ones(4)
    with pytest.raises(ValueError, match="running_var: expected memory of its own"):
        NF.batch_norm(X, shared, shared, training=True)
    with pytest.raises(ValueError, match="running_var: expected elements that do not overlap"):
        NF.batch_norm(X, shared, ones(1).expand(4), training=True)
    assert (shared == 1).all()


def test_an_input_that_autograd_cannot_save_changes_nothing():
    with torch.inference_mode():
        x = X.clone()
    layer = batch()
    with pytest.raises(ValueError, match=r"x: .* inference mode"):
        layer(x)
    assert_close(layer.state_dict(), batch().state_dict())
