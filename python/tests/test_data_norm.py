"""Paddle's DataNorm."""

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

import normkit.numpy as nk
import normkit.torch as nt
from reference import channels_last

ROWS = [[0.0, 5, 3, 5], [2, 1, 4, 7], [1, 1, 0, 9]]
PADDLE_Y = [[0, 0, 1, 2], [0.5, 0, 1.5, 3], [0, 0, 0, 0]]
PADDLE_INCREMENT = [[1, 1, 1, 1], [1.5, 1, 3.5, 6], [0.5002, 0.0002, 6.5002, 26.0002]]


def summary_of(layer):
    return torch.stack(list(layer.buffers()))


def test_slots_give_paddles_values(route):
    layer, x = nt.DataNorm(4, slot_dim=2, decay=1.0), torch.tensor(ROWS, requires_grad=True)
    layer.batch_sum.fill_(1e4)
    layer.batch_square_sum.fill_(4e4)
    assert (layer.means.tolist(), layer.scales.tolist()) == ([1] * 4, [0.5] * 4)
    before, y = summary_of(layer), layer(x)
    y.sum().backward()
    assert y.tolist() == PADDLE_Y
    assert x.grad.tolist() == [[0, 0, 0.5, 0.5], [0.5] * 4, [0.5, 0.5, 0, 0]]
    assert_close(
        summary_of(layer) - before, torch.tensor(PADDLE_INCREMENT).double(), rtol=0, atol=1e-5
    )


def test_numpy_returns_increments_as_values():
    summary = nk.Summary(np.full(4, 1e4), np.full(4, 1e4), np.full(4, 4e4))
    before, increment = np.array(summary), np.empty((3, 4))
    y = nk.data_norm(ROWS, *summary, training=True, slot_dim=2, increment=increment)
    assert y.tolist() == PADDLE_Y
    assert (summary.means.tolist(), summary.scales.tolist()) == ([1] * 4, [0.5] * 4)
    np.testing.assert_allclose(increment, PADDLE_INCREMENT)
    summary.absorb(2 * increment, decay=0.5)
    np.testing.assert_allclose(summary, 0.5 * before + 2 * increment)


def test_numpy_training_updates_the_summary():
    summary, x = nk.Summary.initial(2), np.float32([[1, 2], [3, 6]])
    assert nk.data_norm(x, *summary, training=True, decay=1.0).tolist() == x.tolist()
    np.testing.assert_allclose(summary, [[10002] * 2, [4, 8], [10010.0002, 10040.0002]], rtol=1e-12)


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("shape", [(7, 3), (4, 3, 5), (2, 3, 2, 3, 2)])
def test_steps_follow_the_formula(per_step, shape, route):
    layer = nt.DataNorm(3, decay=0.01, affine=True, per_step=per_step).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    for _ in range(3):
        x = channels_last(torch.randn(shape).double() + 5).requires_grad_()
        size, total, squares = before = summary_of(layer)
        rows = x.movedim(1, -1).reshape(-1, 3)
        centred, count = rows - total / size, len(rows)
        expected = centred * (size / squares).sqrt() * layer.weight + layer.bias
        y, sources = layer(x).movedim(1, -1).reshape(-1, 3), [x, *layer.parameters()]
        assert_close(y, expected, rtol=1e-12, atol=1e-12)
        assert_close(*(torch.autograd.grad(v.square().sum(), sources) for v in (y, expected)))
        increment = torch.stack([torch.ones(3), rows.mean(0), centred.square().mean(0) + 1e-4])
        expected = 0.01 * before + increment * (1 if per_step else count)
        assert_close(summary_of(layer), expected, rtol=1e-12, atol=0)


def test_only_training_mode_updates_with_or_without_gradients(route):
    layer, x = nt.DataNorm(2, slot_dim=-1, decay=1.0), torch.ones(3, 2)
    layer.eval()(x)
    with torch.no_grad():
        layer.train()(x)
    assert layer.batch_size.tolist() == [10003, 10003]


def test_a_column_that_is_not_finite_keeps_its_summary(route):
    layer = nt.DataNorm(2)
    before = summary_of(layer)
    layer(torch.tensor([[torch.nan, 1.0], [2, 3]]))
    assert (summary_of(layer) == before).tolist() == [[True, False]] * 3


@pytest.mark.parametrize(
    "cast", [nn.Module.half, nn.Module.float, lambda m: m.to("cpu", torch.bfloat16)]
)
def test_the_summary_survives_casts_and_checkpoints(cast):
    model = nn.Sequential(nt.DataNorm(2, affine=True))
    model(torch.randn(5, 2))
    before = summary_of(model)
    dtype = cast(model)[0].weight.dtype
    assert dtype == cast(nn.Linear(1, 1)).weight.dtype
    assert_close(summary_of(model), before, rtol=0, atol=0)
    assert model.eval()(torch.ones(1, 2, dtype=dtype)).dtype == dtype
    fresh = cast(nn.Sequential(nt.DataNorm(2, affine=True)))
    fresh.load_state_dict(model.state_dict())
    assert_close(summary_of(fresh), before, rtol=0, atol=0)
    fresh.load_state_dict({k: v.float() for k, v in model.state_dict().items()}, assign=True)
    assert all(buffer.dtype == torch.float64 for buffer in fresh.buffers())


def test_sync_stats_sums_increments_in_one_collective(monkeypatch, route):
    x, calls = torch.randn(5, 3).double(), []
    alone, synced, whole = (nt.DataNorm(3, sync_stats=sync) for sync in (True, True, False))
    alone(x)
    assert alone.batch_size[0].item() == pytest.approx(10005)
    # A group of two workers with the same batch.
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "all_reduce", lambda sums: calls.append(sums.mul_(2)))
    assert_close(synced(x), whole(x.repeat(2, 1))[:5])
    assert_close(summary_of(synced), summary_of(whole))
    assert len(calls) == 1
