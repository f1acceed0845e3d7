"""Ranks with shards of a batch match one process with all of it."""

import contextlib
import copy
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as nt
from comparing import image, randomized, statuses
from conftest import Watching
from normkit.torch import _dispatch, _sync
from ranks import LOOPBACK, Ranks
from shards import Batch, assert_same_on_all_ranks, assert_state, shard_sizes, step

ROUTES = ["engine", "decomposition", "mixed"]


@pytest.fixture(scope="module", params=[2, 4], ids="{} ranks".format)
def ranks(request, tmp_path_factory):
    ranks = Ranks(request.param, tmp_path_factory)
    yield ranks
    ranks.stop()


def taking(route, rank):
    if route == "decomposition" or (route == "mixed" and rank % 2):
        return Watching()
    return mock.patch.object(_dispatch, "decompose", side_effect=AssertionError("decomposed"))


@contextlib.contextmanager
def counting_collectives():
    def count():
        return distributed.group.WORLD._get_sequence_number_for_group()

    counted, before = [], count()
    yield counted
    counted.append(count() - before)


def match_the_whole_batch(rank, count, route):
    activations = [None, "relu", "silu", nn.PReLU(5, dtype=torch.float64), "relu6"]
    for turn, sizes in enumerate(shard_sizes(count) * 4):
        batch = Batch(
            sizes,
            [(5,), (5, 3), (5, 4, 3)][turn % 3],
            residual=turn % 2 == 1,
            mask=turn % 7 >= 4,
            channels_last=turn % 4 < 2,
        )
        layer = batch.layer(
            activation=activations[turn // 4],
            momentum=None if turn % 4 == 3 else 0.3,
            affine=turn % 6 != 5,
            track_running_stats=turn % 9 != 8,
        )
        for _ in range(2):
            expected = batch.whole(layer)
            with taking(route, rank), counting_collectives() as collectives:
                found = step(layer, **batch.shard(rank))
            assert collectives == [2]
            batch.assert_matches(rank, layer, found, expected)
            if route != "mixed":
                assert_same_on_all_ranks(layer)


def stay_accurate_at_any_mean(rank, count, route):
    for dtype, mean, tolerance in [
        (torch.float32, 1e6, 1e-5),
        (torch.float64, 1e13, 1e-12),
        (torch.bfloat16, 30, 2e-2),
    ]:
        batch = Batch([40, 3, 0, 9][:count], (4, 30, 20), dtype=dtype, mean=mean)
        layer = batch.layer(activation="tanh")
        expected = batch.whole(layer)
        with taking(route, rank):
            found = step(layer, **batch.shard(rank))
        batch.assert_matches(rank, layer, found, expected, tolerance)


def survive_empty_and_non_finite_batches(rank, count, route):
    layer = nt.SyncBatchNorm(3)
    before = copy.deepcopy(layer)
    with taking(route, rank):
        found = step(layer, torch.empty(0, 3), torch.empty(0, 3))
        assert found["y"].shape == (0, 3)
        assert not found["weight"].any()
        found = step(layer, torch.ones(2, 3), torch.ones(2, 3), mask=torch.tensor(False))
        assert not any(values.any() for values in found.values())
        assert_state(layer, before)

        layer(torch.full((int(rank == 1), 3), 5.0))
        assert_close(layer.running_mean, torch.full((3,), 0.5))
        assert layer.running_var.tolist() == [1, 1, 1]

        x, before = torch.randn(4, 3) + rank, copy.deepcopy(layer)
        if rank == 1:
            x[0, 0], x[1, 1] = torch.nan, torch.inf
        y = layer(x)
    assert y[:, :2].isnan().all()
    assert y[:, 2].isfinite().all()
    for name in ("running_mean", "running_var"):
        assert (getattr(layer, name) != getattr(before, name)).tolist() == [False, False, True]
    assert layer.num_batches_tracked == 2
    assert_same_on_all_ranks(layer)


def need_different_gradients(rank, count, route):
    batch = Batch([3] * count, (4, 2), residual=True)
    for affine in (True, False):
        layer = batch.layer(activation="relu", affine=affine)
        expected, shard = batch.whole(layer), batch.shard(rank)
        x, residual = shard["x"].requires_grad_(rank == 0), shard["residual"]
        with taking(route, rank):
            layer(x, residual=residual).backward(shard["dy"])
        if rank == 0:
            assert_close(x.grad, batch.rows(expected[0]["x"], rank))
    with taking(route, rank):
        assert not layer(x.detach()).requires_grad


def give_second_derivatives(rank, count, route):
    def curvature(layer, x, dy, residual, mask):
        x = x.clone().requires_grad_()
        y = layer(x, residual=residual, mask=mask)
        (dx,) = torch.autograd.grad(y.square(), x, dy, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, layer.weight])

    batch = Batch([4, 1, 0, 2][:count], (3, 2), residual=True, mask=True)
    for activation in ("relu", "gelu"):
        layer = batch.layer(activation=activation)
        whole = nt.BatchNorm1d(3, activation=activation, dtype=torch.float64)
        whole.load_state_dict(layer.state_dict())
        expected = curvature(whole, **batch.tensors)
        if route == "mixed":
            with taking(route, rank), pytest.raises(RuntimeError, match="alike on all ranks"):
                curvature(layer, **batch.shard(rank))
            continue
        with taking(route, rank):
            dx, dweight = curvature(layer, **batch.shard(rank))
        distributed.all_reduce(dweight)
        assert_close([dx, dweight], [batch.rows(expected[0], rank), expected[1]])
        assert_state(layer, whole)


def recompute_without_a_second_update(rank, count, route):
    batch = Batch([2, 0, 3, 1][:count], (4, 3))
    for reentrant in (False, True):
        layer = batch.layer(activation="relu")
        expected = batch.whole(layer)
        with taking(route, rank):
            found = step(
                layer,
                **batch.shard(rank),
                through=lambda f, x, kind=reentrant, **_: checkpoint(f, x, use_reentrant=kind),
            )
        batch.assert_matches(rank, layer, found, expected)


def sum_data_norm_increments(rank, count, route):
    for settings in ({}, {"per_step": True}, {"slot_dim": 2}):
        layer = nt.DataNorm(4, decay=0.5, sync_stats=True, **settings)
        shards = [torch.randn(rows, 4).double().relu() for rows in [5, 0, 2, 1][:count]]
        shards[0][:, 2], shards[0][0, 3] = 1, torch.inf
        before = torch.stack(list(layer.buffers()))
        expected = 0.5 * before
        for shard in shards:
            # With an ordinary column 3, a lone layer's change shows this shard's increment.
            alone = nt.DataNorm(4, decay=1.0, **settings)
            alone(shard.nan_to_num(posinf=0))
            expected += torch.stack(list(alone.buffers())) - before
        expected[:, 3] = before[:, 3]
        with taking(route, rank), counting_collectives() as collectives:
            y = checkpoint(layer, shards[rank].requires_grad_(), use_reentrant=True)
            y.sum().backward()
            layer.eval()(shards[rank])
        assert collectives == [1]
        assert_close(y, nt.DataNorm(4, **settings)(shards[rank]))
        assert_close(torch.stack(list(layer.buffers())), expected, rtol=1e-12, atol=1e-9)
        assert_same_on_all_ranks(layer)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "check",
    [
        match_the_whole_batch,
        stay_accurate_at_any_mean,
        survive_empty_and_non_finite_batches,
        need_different_gradients,
        give_second_derivatives,
        recompute_without_a_second_update,
        sum_data_norm_increments,
    ],
)
def test_ranks_on_each_route(ranks, check, route):
    ranks.run(check, route)


def evaluate_alone(rank, count):
    for tracked in (True, False):
        layer, x = nt.SyncBatchNorm(3, track_running_stats=tracked).eval(), torch.randn(4, 3) + rank
        with counting_collectives() as collectives:
            found = step(layer, x, x)
        assert collectives == [0]
        assert_close(found["y"], nn.BatchNorm1d(3, track_running_stats=tracked).eval()(x))


def keep_to_their_groups(rank, count):
    groups = [distributed.new_group(range(first, count, 2)) for first in (0, 1)]
    batches = [Batch([3, 2][: count // 2], (3,), mean=mean) for mean in (0, 9)]
    batch = batches[rank % 2]
    layer = batch.layer()
    expected = batch.whole(layer)
    layer.process_group = groups[rank % 2]
    batch.assert_matches(rank // 2, layer, step(layer, **batch.shard(rank // 2)), expected)
    twin = copy.deepcopy(layer)
    assert twin.process_group is layer.process_group
    assert twin.weight is not layer.weight
    with pytest.raises(ValueError, match="process_group: expected a group that this rank is in"):
        nt.SyncBatchNorm(3, process_group=groups[1 - rank % 2])(torch.ones(2, 3))


def refuse_bad_calls_before_any_collective(rank, count):
    layer = nt.SyncBatchNorm(3)
    for x, keywords, message in [
        (torch.ones(3), {}, "at least 2 axes"),
        (torch.ones(2, 4), {}, "expected 4 values"),
        (torch.ones(2, 3), {"residual": torch.ones(1, 3)}, "residual"),
        (torch.ones(2, 3), {"mask": torch.ones(5, 1).bool()}, "mask"),
    ]:
        with counting_collectives() as collectives, pytest.raises(ValueError, match=message):
            layer(x, **keywords)
        assert collectives == [0]
    assert_state(layer, nt.SyncBatchNorm(3))


def stay_synchronised_when_traced(rank, count):
    batch = Batch([3, 1, 0, 2][:count], (4, 3))
    for trace in (torch.fx.symbolic_trace, lambda model: torch.compile(model, backend="aot_eager")):
        layer = batch.layer(activation="relu")
        expected, traced = batch.whole(layer), trace(nn.Sequential(layer))
        found = step(layer, **batch.shard(rank), through=lambda _, x, f=traced, **__: f(x))
        batch.assert_matches(rank, layer, found, expected)


def train_a_converted_model(rank, count, build):
    original, x = randomized(build()), image(2 * count, 3, 32, 32)
    converted = nt.convert(copy.deepcopy(original), sync=True)
    assert set(statuses(converted).values()) == {"fused"}
    parallel = DistributedDataParallel(converted)
    found, expected = parallel(x.chunk(count)[rank]), original(x)
    (found.square().sum() * count).backward()
    expected.square().sum().backward()
    assert_close(found, expected.chunk(count)[rank])
    assert_close(converted.state_dict(), original.state_dict())
    assert_close(*([p.grad for p in model.parameters()] for model in (converted, original)))
    assert repr(nt.revert(converted)) == repr(original)


def residual_network():
    from torchvision.models.resnet import BasicBlock

    layers = [nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU(), BasicBlock(4, 4)]
    return nn.Sequential(*layers)


def timm_network():
    from timm.layers import BatchNormAct2d

    return nn.Sequential(nn.Conv2d(3, 4, 3, 4), BatchNormAct2d(4, act_layer=nn.SiLU))


@pytest.mark.parametrize("build", [residual_network, timm_network])
def test_convert_synchronises_and_keeps_the_fusions(ranks, build):
    ranks.run(train_a_converted_model, build)


def convert_pytorchs_layer(rank, count):
    original, x = randomized(residual_network()), image(2 * count, 3, 16, 16)
    converted = nt.convert(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(original)))
    assert set(statuses(converted).values()) == {"fused"}
    assert_close(converted(x.chunk(count)[rank]), original(x).chunk(count)[rank])
    assert type(nt.revert(converted)[1]) is nn.SyncBatchNorm


def test_convert_handles_pytorchs_layer(ranks):
    ranks.run(convert_pytorchs_layer)


class Freezing(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        for layer in self:
            layer.training = mode and not isinstance(layer, nn.SyncBatchNorm)
        return self


def freeze_pytorchs_layer(rank, count):
    for sync in (False, True):
        model = nt.convert(Freezing(nn.SyncBatchNorm(3), nn.ReLU()), sync=sync)
        assert isinstance(model[0], nt.SyncBatchNorm)
        assert not model.train()[0].training
        model[0].train()
        model(torch.full((2, 3), float(rank)))
        assert_close(model[0].running_mean, torch.full((3,), 0.05 * (count - 1)))
        assert type(nt.revert(model)[0]) is nn.SyncBatchNorm


def test_a_model_that_freezes_pytorchs_layer_still_finds_it(ranks):
    ranks.run(freeze_pytorchs_layer)


def test_synchronising_keeps_an_activation_and_refuses_what_it_cannot_change():
    class Custom(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    model, x = nn.Sequential(nt.BatchNorm1d(3, activation=nn.PReLU()), Custom(3)), torch.randn(5, 3)
    with pytest.raises(ValueError, match="at '1', found Custom, which has its own `forward`"):
        nt.convert(model, sync=True)
    assert type(model[0]) is nt.BatchNorm1d
    expected = model[0](x)
    assert isinstance(nt.convert(model[0], sync=True), nt.SyncBatchNorm)
    assert_close(model[0](x), expected)
    assert type(nt.revert(model[0])) is nt.BatchNorm1d
    assert_close(model[0](x), expected)
    with pytest.raises(RuntimeError, match=r"convert\(model, sync=True\)"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nt.BatchNorm1d(3)))


def train_under_data_parallel(rank, count):
    def network(*norm):
        torch.manual_seed(1)
        return nn.Sequential(nn.Conv1d(2, 4, 1), *norm, nn.Flatten(), nn.Linear(12, 1)).double()

    batch = Batch([5, 0, 2, 1][:count], (2, 3))
    whole = network(nn.BatchNorm1d(4), nn.ReLU())
    ours = network(nt.SyncBatchNorm(4, activation="relu"), nn.Identity())
    # The gradients are averaged over the ranks, and the whole batch's are a sum.
    runs = (whole, batch.tensors, 1), (DistributedDataParallel(ours), batch.shard(rank), count)
    for model, data, factor in runs:
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        for _ in range(3):
            optimizer.zero_grad()
            (factor * model(data["x"]).square().sum()).backward()
            optimizer.step()
    assert_state(ours, whole)
    assert_same_on_all_ranks(ours)


@pytest.mark.parametrize(
    "check",
    [
        evaluate_alone,
        keep_to_their_groups,
        refuse_bad_calls_before_any_collective,
        stay_synchronised_when_traced,
        train_under_data_parallel,
    ],
)
def test_ranks(ranks, check):
    ranks.run(check)


def outlive_the_last_rank(rank, count):
    timeout, x = 2, torch.randn(4, 3, requires_grad=True)
    groups = [distributed.new_group() for _ in range(3)]
    layers = [nt.SyncBatchNorm(3, process_group=group) for group in groups]
    y = layers[2](x)
    distributed.barrier()
    if rank == count - 1:
        os._exit(1)
    for group in (*groups, distributed.group.WORLD):
        group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=timeout))
        group.set_timeout(timedelta(seconds=timeout))
    data_norm = nt.DataNorm(3, sync_stats=True)
    for layer, route, attempt in [
        (layers[0], "engine", lambda: layers[0](x)),
        (layers[1], "decomposition", lambda: layers[1](x)),
        (layers[2], "engine", lambda: y.sum().backward()),
        (data_norm, "engine", lambda: data_norm(x)),
    ]:
        before, start = copy.deepcopy(layer), time.monotonic()
        with taking(route, rank), pytest.raises(RuntimeError, match="gloo"):
            attempt()
        assert time.monotonic() - start < timeout + 5
        assert_close(layer.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_dead_rank_makes_the_others_raise_and_keep_their_state(ranks):
    ranks.run(outlive_the_last_rank, dying=ranks.count - 1)


def test_without_a_group_it_is_batch_norm(route):
    batch = Batch([6], (3, 4), residual=True, mask=True)
    layer = batch.layer(activation="silu")
    expected = batch.whole(layer)
    batch.assert_matches(0, layer, step(layer, **batch.shard(0)), expected)
    assert layer.state_dict().keys() == nn.SyncBatchNorm(3).state_dict().keys()
    with pytest.raises(ValueError, match="more than 1 value"):
        nt.SyncBatchNorm(3)(torch.ones(1, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_one_rank_over_nccl(tmp_path, monkeypatch, route):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    # A lone rank would otherwise skip its collectives.
    monkeypatch.setattr(_sync, "_has_peers", lambda group: True)
    distributed.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        distributed.all_reduce(torch.zeros(1, device="cuda"))
        for rows in (7, 0):
            batch = Batch(
                [rows], (8, 6, 5), residual=True, mask=True, dtype=torch.float32, mean=1e4
            )
            layer = batch.layer(activation="silu", momentum=None)
            expected = batch.whole(layer)
            shard = {name: tensor.cuda() for name, tensor in batch.shard(0).items()}
            layer.cuda()
            torch.cuda.set_sync_debug_mode("error")
            with counting_collectives() as collectives:
                found = step(layer, **shard)
            torch.cuda.set_sync_debug_mode("default")
            assert collectives == [2]
            batch.assert_matches(0, layer, found, expected, 1e-5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        distributed.destroy_process_group()


def test_the_example_learns_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    example = Path(__file__).parents[2] / "examples" / "distributed_training.py"
    output = subprocess.check_output(
        [sys.executable, "-m", "torch.distributed.run", *launch, example],
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK},
        text=True,
        timeout=300,
    )
    assert float(output.split("on 2 ranks:")[1]) > 0.9
