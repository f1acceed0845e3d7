"""Models that change a tensor through `.data`, where autograd cannot see."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit.torch as nt
from comparing import Parts, assert_same, converted_pair, image, randomized, statuses

utilities = sys.modules[__name__]


class Zeroes(Parts):
    def forward(self, x):
        y = F.relu(self.bn(x))
        y.data[..., 3:] = 0
        return self.conv(y)


class Clips(Parts):
    def forward(self, x):
        y = self.bn(x)
        y.data.view(-1)[1].clamp_(max=-9)
        return self.conv(y)


class Rounding:
    @staticmethod
    def rounded(ys):
        for y in ys:
            y[:, 0].data.floor_()
        return ys[0]


class InMixin(Rounding, Parts):
    def forward(self, x):
        return self.conv(self.rounded([F.relu(self.bn(x))]))


class Prune(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        values = y.data
        torch.floor(values, out=values)
        return y.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy


class InFunction(Parts):
    def forward(self, x):
        return self.conv(Prune.apply(F.relu(self.bn(x))))


def halve(values):
    values.mul_(0.5)


def halve_later(y):
    halve(y.data)


def halve_much_later(y):
    halve_later(y)


class Flattens(Parts):
    def forward(self, x):
        y = F.relu(self.bn(x))
        y.data.transpose(0, 1).detach().mT.sub_(0.5)
        return self.conv(y)


class ByFunction(Parts):
    def forward(self, x):
        y = F.relu(self.bn(x))
        torch.clamp_(y.data, min=0.5)
        return self.conv(y)


class ByHelpers(Parts):
    def forward(self, x):
        y = F.relu(self.bn(x))
        halve_much_later(y)
        return self.conv(y)


class Rebinds(Parts):
    def forward(self, x):
        y = self.absent
        if y is None:
            y = F.relu(self.bn(x))
        y.data.sub_(0.5)
        return self.conv(y)


class AfterParameter(Parts):
    def forward(self, x):
        y = (self.conv.bias[:, None, None] + self.bn(x)).relu()
        y.data.sub_(0.5)
        return self.conv(y)


class Accumulates(Parts):
    def forward(self, x):
        y = 0
        y += self.bn(x)
        y = y.relu()
        y.data.sub_(0.5)
        return self.conv(y)


class ByGrandchild(Parts):
    def __init__(self):
        super().__init__()
        self.conv.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.conv.norm(x).relu()
        y.data.sub_(0.5)
        return self.conv(y)


class ByModulesHelper(Parts):
    def forward(self, x):
        y = F.relu(self.bn(x))
        [utilities.halve_later(one) for one in [y]]
        return self.conv(y)


class Replaces(Parts):
    def forward(self, x):
        x = self.conv(x)
        y = F.relu(self.bn(x))
        x.data = x.data * 2
        return self.conv(y)


class Enumerates(Parts):
    def forward(self, x):
        y = F.relu(self.bn(x))
        for index, row in enumerate(y.data):
            row[index] = 0
        return self.conv(y)


class InPlaceByPosition(Parts):
    def forward(self, x):
        y = F.relu(self.bn(x))
        F.threshold(torch.flatten(y.data, 1), 0.5, 0.0, True)
        return self.conv(y)


WRITERS = [Zeroes, Clips, InMixin, InFunction, Flattens, ByFunction, ByHelpers, Rebinds]
WRITERS += [AfterParameter, Accumulates, ByGrandchild, ByModulesHelper, Replaces, Enumerates]
WRITERS += [InPlaceByPosition]


def test_a_second_convert_sees_code_that_was_added():
    converted, original = converted_pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    added = randomized(Zeroes())
    for model in (converted, original):
        model.append(copy.deepcopy(added))
    assert_same(nt.convert(converted), original, image())


@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_change_through_data_reaches_the_backward_pass(kind, save_memory):
    original = randomized(nn.Sequential(kind()))
    converted = nt.convert(copy.deepcopy(original), save_memory=save_memory)
    assert_same(converted, original, image())
    assert "`.data`" in nt.report(converted)[0].detail


def test_a_change_to_parameters_through_data_does_not_stop_a_fusion():
    class Averages(Parts):
        def get_base_layer(self):
            return self.conv

        def unmerge(self, name):
            layer = self.get_base_layer()
            parameter = getattr(layer, name)
            parameter.data -= 0.1
            next(self.children()).bias.data[0] = 0

        def forward(self, x):
            self.unmerge("weight")
            weight = self.conv.weight
            weight.data.clamp_(-1, 1)
            x.data["seen"] = isinstance(x, types.UnionType)
            for parameter in self.other_conv.parameters():
                parameter.data.mul_(0.9)
            first, second = self.bn.running_mean, self.bn.running_var
            for buffer in (first, second):
                buffer.data.add_(x.data.abs().mean().mul_(0.1))
            return self.act(self.bn(self.conv(x)))

    assert statuses(nt.convert(Averages()))["bn"] == "fused"
