"""What `report` says, from the source alone and with an example."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as nt
from comparing import assert_same, converted_pair, image
from test_convert import AddsReLU, Block, stack


def test_it_reads_as_a_table():
    model = nt.convert(nn.Sequential(Block(), AddsReLU(4), nn.GroupNorm(2, 4), nn.SiLU()))
    model.append(nn.LayerNorm(5))
    for hooked in model[3:]:
        hooked.register_forward_hook(print)
    assert str(nt.report(model)).splitlines() == [
        "0.bn        fused     with the add and ReLU",
        "0.other_bn  skipped   no call of it is seen in the source, so only an example can tell",
        "1           fused     with relu",
        "2           replaced  hooks must see the values before SiLU",
        "4           skipped   it has hooks",
        "2 fused, 2 skipped, 1 replaced",
    ]


def test_what_is_not_converted_says_so():
    assert {entry.detail for entry in nt.report(stack())} == {"it has not been converted"}
    [entry] = nt.report(nt.convert(nn.LayerNorm(4)))
    assert entry == (
        "(model)",
        "skipped",
        "a norm is run by its caller: convert the module that calls it",
    )


def test_it_follows_the_mode():
    model = nt.convert(nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU()))
    assert nt.report(model)[0][1:] == ("replaced", "Dropout reads its output, and does not fuse")
    assert nt.report(model.eval())[0][1:] == ("fused", "with ReLU")


def test_an_example_is_measured_and_changes_nothing():
    model, x = nt.convert(stack().double()), image()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = nt.report(model, x)
    assert [entry.status for entry in found] == ["fused", "fused", "skipped"]
    assert found[2].detail == "the example does not call it"
    assert found.difference < 1e-12
    assert min(*found.original, *found.converted) > 0
    assert "largest difference" in str(found)
    assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_an_example_shows_what_the_source_cannot():
    class Broadcasts(Block):
        def forward(self, x, skip):
            return self.act(self.bn(x) + skip)

    model, x = nt.convert(Broadcasts().double()), image()
    assert nt.report(model, x, skip=x)[0].status == "fused"
    assert nt.report(model, x, skip=x[:1])[0].status == "replaced"


class Modern(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.act = nn.LayerNorm(5), nn.Linear(5, 5), nn.GELU()
        self.group, self.shortcut = nn.GroupNorm(2, 4), nn.Sequential(nn.Conv2d(4, 4, 1))
        self.pair = nn.Sequential(nn.Conv2d(4, 4, 1), self.group, nn.Identity())


class AddBefore(Modern):
    def forward(self, x, scale):
        x = x + self.linear(x)
        return x + self.linear(self.norm(x))


class GatedAddAndModulation(Modern):
    def forward(self, x, scale):
        branch = scale[:, None, None] * self.linear(x)
        x = x + branch
        residual = x
        x = self.norm(x) * (1 + scale)[:, None, None] + scale.unsqueeze(1).unsqueeze(1)
        return residual + self.linear(x)


class GroupModulation(Modern):
    def forward(self, x, scale):
        scale, shift = scale[:, :4, None, None], scale[:, 1:, None, None]
        x = self.group(x)
        x = x * (1 + scale) + shift
        return F.silu(x)


class Transposes(Modern):
    def forward(self, x, scale):
        return self.act(self.norm(x.transpose(2, 3)).transpose(2, 3))


class AcrossModules(Modern):
    def forward(self, x, scale):
        y = self.pair(x)
        x = self.shortcut(x)
        y += x
        return self.act(y)


@pytest.mark.parametrize(
    ("build", "detail"),
    [
        (AddBefore, "with the add before it"),
        (GatedAddAndModulation, "with the add before it and the modulation"),
        (GroupModulation, "with the modulation and silu"),
        (Transposes, "with GELU"),
        (AcrossModules, "with the add and GELU"),
    ],
)
def test_the_forecast_is_what_runs(build, detail):
    converted, original = converted_pair(build())
    inputs = image(), image(3, 5)
    assert_same(converted, original, *inputs)
    for found in (nt.report(converted), nt.report(converted, *inputs)):
        assert [entry.detail for entry in found if entry.status == "fused"] == [detail]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 5, max_norm=0.1), nn.BatchNorm1d(5)
        self.lazy, self.closure = nn.LazyLinear(5), lambda x: self.norm(x)
        self.table.weight.gain, self.kept = 2.0, [self.table.weight * 2]

    def forward(self, indices):
        noise = self.table.weight.gain * (random.random() + np.random.rand() + torch.rand(5))
        return self.lazy(self.closure(self.table(indices)) + noise)


def test_an_example_leaves_the_model_and_the_generators_as_they_were():
    def state():
        tensors = model.table.weight, *model.norm.buffers(), torch.get_rng_state()
        return [t.tolist() for t in tensors], random.getstate(), np.random.get_state()[2]

    model = nt.convert(Stateful())
    before = state()
    assert nt.report(model, torch.arange(4)).difference < 1e-4
    assert state() == before
    assert model.norm.weight.grad is None


def test_a_recomputation_that_stops_within_a_norm_is_no_refusal():
    class Ends(nn.Sequential):
        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

        def inner(self, x):
            return self[1](self[0](x) + x)

    model = nt.convert(Ends(nn.Linear(4, 4), nn.LayerNorm(4)))
    assert [entry.status for entry in nt.report(model, torch.randn(3, 4))] == ["fused"]


def test_an_example_runs_beside_offloaded_parameters():
    model = nt.convert(nn.Sequential(nn.LayerNorm(4), nn.ReLU()))
    model.offloaded = nn.Parameter(torch.empty(4, device="meta"))
    assert nt.report(model, torch.randn(3, 4)).difference < 1e-5
