"""SparseConvNet's BatchNorm."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import normkit.torch as nt


@pytest.mark.parametrize(
    ("layer", "slope"),
    [(nt.SparseBatchNorm, 1), (nt.BatchNormReLU, 0), (nt.BatchNormLeakyReLU, 0.333)],
)
def test_it_is_batch_norm_whose_momentum_weights_the_old_value(layer, slope, route):
    ours, theirs = layer(5), nn.BatchNorm1d(5, eps=1e-4, momentum=0.01)
    for rows, training in ((7, True), (40, True), (3, False)):
        x = torch.randn(rows, 5)
        assert_close(ours.train(training)(x), nn.LeakyReLU(slope)(theirs.train(training)(x)))
    assert_close((ours.running_mean, ours.running_var), (theirs.running_mean, theirs.running_var))


def test_one_row_and_no_rows(route):
    layer, x = nt.BatchNormReLU(4), torch.randn(1, 4)
    layer.bias.data = torch.tensor([-1.0, 0, 1, 2])
    assert layer(x).tolist() == [[0, 0, 1, 2]]
    assert layer(torch.empty(0, 4)).shape == layer(torch.empty(0)).shape == (0, 4)
    assert_close((layer.running_mean, layer.running_var), (0.01 * x[0], torch.ones(4)))


def test_sparseconvnet_tensors_keep_their_coordinates():
    sparse = SimpleNamespace(
        features=torch.randn(6, 3), metadata=object(), spatial_size=torch.ones(3)
    )
    features, layer = sparse.features, nt.SparseBatchNorm(3)
    output = layer(sparse, residual=sparse)
    assert output.metadata is sparse.metadata
    assert output.spatial_size is sparse.spatial_size
    assert sparse.features is features
    assert_close(output.features, layer(features) + features)


def test_spconv_tensors_are_rebuilt_their_own_way():
    @dataclass(frozen=True)
    class SparseConvTensor:
        features: torch.Tensor
        indices: torch.Tensor

        def replace_feature(self, features):
            return replace(self, features=features)

    sparse, layer = SparseConvTensor(torch.randn(6, 3), torch.zeros(6, 4)), nt.SparseBatchNorm(3)
    assert layer(sparse).indices is sparse.indices
    assert_close(layer(sparse).features, layer(sparse.features))


@pytest.mark.parametrize("names", [("running_mean", "running_var"), ("runningMean", "runningVar")])
def test_checkpoints_load_under_both_spellings(names):
    model = nn.Sequential(nt.SparseBatchNorm(2))
    state = {f"0.{name}": torch.rand(2) for name in ("weight", "bias", *names)}
    model.load_state_dict(state)
    assert_close(list(model.state_dict().values()), list(state.values()))


def test_reset_sizes_and_printing():
    layer = nt.SparseBatchNorm(3, leakiness=0.5)
    layer(torch.randn(4, 3)).sum().backward()
    layer.weight.data += 1
    layer.reset()
    layer.clear_state()
    assert layer.weight.grad is None
    assert_close(layer.state_dict(), nt.SparseBatchNorm(3).state_dict())
    assert layer.input_spatial_size([4, 5]) == [4, 5]
    settings = "3, eps=0.0001, momentum=0.99, affine=True, leakiness=0.5, noise=0.0"
    assert repr(layer) == f"SparseBatchNorm({settings})"


@pytest.mark.parametrize("affine", [True, False])
def test_noise_follows_its_formula_in_training_only(affine, route):
    layer = nt.SparseBatchNorm(3, affine=affine, leakiness=0, noise=0.2)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    x, dy = torch.randn(9, 3, requires_grad=True), torch.randn(9, 3)
    torch.manual_seed(5)
    y = layer(x)
    torch.manual_seed(5)
    a, b = torch.randn(2, 3)
    z = nn.functional.batch_norm(x, None, None, training=True, eps=1e-4) * (1 + 0.2 * a) + 0.2 * b
    expected = (layer.weight * z + layer.bias if affine else z).relu()
    sources = [x, *layer.parameters()]
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, sources, dy), torch.autograd.grad(expected, sources, dy))
    assert not torch.equal(layer(x), y)
    assert torch.equal(layer.eval()(x), layer(x))


WRITES = {
    "side by side": [(slice(None), slice(0, 3)), (slice(None), slice(4, 7))],
    "overlapping": [(slice(None), slice(0, 3)), (slice(None), slice(2, 5))],
    "stepped": [(slice(None), slice(0, 6, 2)), (slice(None), slice(4, 7))],
}


@pytest.mark.parametrize("writes", WRITES)
@pytest.mark.parametrize("learned_matrix", [False, True])
@pytest.mark.parametrize("chained", [False, True])
def test_output_into_columns(writes, learned_matrix, chained, route):
    layer, dy, results = nt.BatchNormLeakyReLU(3), torch.randn(6, 8), []
    x, start = (
        torch.randn(6, 3, requires_grad=True),
        torch.randn(6, 8, requires_grad=learned_matrix),
    )
    for direct in (True, False):
        matrix, source = start * 1, x
        for index in WRITES[writes]:
            if direct:
                written = layer(source, out=matrix[index])
            else:
                written = matrix[index] = layer(source.clone())
            source = written if chained else x * x
        sources = [x, layer.weight, *([start] if learned_matrix else [])]
        results.append((matrix, torch.autograd.grad(matrix, sources, dy)))
    assert_close(*results)


def test_output_may_replace_the_input(route):
    layer, x = nt.BatchNormReLU(3), torch.randn(6, 3)
    expected = layer(x)
    gradient = torch.autograd.grad(expected.sum(), layer.weight)
    copy = x.clone()
    assert_close(torch.autograd.grad(layer(copy, out=copy).sum(), layer.weight), gradient)
    with torch.no_grad():
        assert layer(x, out=x) is x
    assert_close(x, expected)
