"""Models whose own code would notice a new class, or a fusion."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import normkit.torch as nt
from comparing import Parts, assert_same, converted_pair, image, randomized, statuses

AFTER = {nn.BatchNorm2d: F.relu}


class Walk(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)])
        self.norm_layer = nn.BatchNorm2d

    def forward(self, x):
        for layer in self.layers:
            x = self.after(layer, layer(x))
        return x


class ByAttribute(Walk):
    def after(self, layer, x):
        return x.relu() if isinstance(layer, self.norm_layer) else x


class ByMatch(Walk):
    def after(self, layer, x):
        match layer:
            case nn.BatchNorm2d():
                return x.relu()
        return x


class ByTable(Walk):
    def after(self, layer, x):
        return AFTER.get(type(layer), torch.clone)(x)


class ByName(Walk):
    def after(self, layer, x):
        return x.relu() if "BatchNorm2d" in layer.__class__.__name__[:11] else x


class WithoutResult(Walk):
    def after(self, layer, x):
        self.change(layer, x)
        return x

    def change(self, layer, x):
        if isinstance(layer, nn.BatchNorm2d):
            x.relu_()


class Clamped(nn.BatchNorm2d):
    def __call__(self, x):
        return super().__call__(x).clamp(-0.5, 0.5)


class WithGain(nn.BatchNorm2d):
    def gain(self):
        return self.weight.abs().mean()


class Gained(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * self[1].gain()


@pytest.mark.parametrize(
    "model",
    [
        *(kind() for kind in (ByAttribute, ByMatch, ByTable, ByName, WithoutResult)),
        nn.Sequential(nn.Conv2d(4, 4, 1), Clamped(4)),
        Gained(nn.Conv2d(4, 4, 1), WithGain(4)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_fold_keeps_a_class_that_the_model_needs(model):
    original, x = randomized(model).eval(), image()
    assert_close(nt.fold(copy.deepcopy(original))(x), original(x))


def test_a_class_in_a_message_or_outside_the_forward_pass_does_not_stop_fold():
    class Checked(Parts):
        def forward(self, x):
            if not isinstance(x, torch.Tensor):
                raise TypeError(f"{type(self).__name__} takes no {type(x)}")
            logging.getLogger().info("a pass")
            return self.bn(self.conv(x))

        def info(self):
            return [type(module).__name__ for module in self.modules()]

        def freeze(self):
            for module in self.modules():
                module.requires_grad_(not isinstance(module, nn.BatchNorm2d))

    assert statuses(nt.fold(Checked().eval()))["bn"] == "folded"


class ThroughVariable(nn.Sequential):
    def forward(self, x):
        for layer in self:
            kind = type(layer)
            x = x + layer(x) if kind is nn.Sequential else layer(x)
        return x


class ThroughArgument(nn.Sequential):
    def forward(self, x):
        return self.by_class(type(self[0]), x)

    def by_class(self, kind, x):
        return x + self[0](x) if kind is nn.Sequential else x


class NamesItself(nn.Sequential):
    def forward(self, x):
        kind = type(self)
        return super(kind, self).forward(x)


@pytest.mark.parametrize("kind", [ThroughVariable, ThroughArgument, NamesItself])
def test_a_class_may_reach_its_test_by_any_way(kind):
    assert_same(*converted_pair(kind(nn.Sequential(nn.BatchNorm2d(4)))), image())


def test_a_subclass_reads_its_counter_after_the_update():
    class WarmUp(nn.BatchNorm2d):
        def forward(self, x):
            y = super().forward(x)
            if self.num_batches_tracked > 0:
                return y
            return y * 0.1

    assert_same(*converted_pair(nn.Sequential(WarmUp(4), nn.ReLU())), image())


def test_a_layer_may_have_the_name_of_a_tensor_method():
    class Fire(Parts):
        def forward(self, x):
            return self.bn(x) + self.conv.expand(x[:, :4])

    model = Fire()
    model.conv.expand = nn.Sequential(nn.ReLU(inplace=True))
    converted, original = converted_pair(model)
    with torch.no_grad():
        x = image()
        assert_close(converted(x.clone()), original(x))


def test_a_batch_norm_that_freezes_itself_is_not_synchronised():
    class AlwaysFrozen(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    with pytest.raises(ValueError, match="its own `train`"):
        nt.convert(nn.Sequential(AlwaysFrozen(4)), sync=True)
