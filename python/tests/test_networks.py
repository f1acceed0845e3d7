"""`convert` and `fold` on the networks of other libraries."""

import copy

import pytest
import torch
from benchmarks.networks import NETWORKS
from torch import nn
from torch.testing import assert_close

import normkit.torch as nt
from comparing import assert_same, image, operators, randomized, statuses


class Output(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.model = name, NETWORKS[name].build()

    def forward(self, x):
        return NETWORKS[self.name].run(self.model, x)


@pytest.mark.parametrize("name", NETWORKS)
def test_convert(name, engine_only):
    original = randomized(Output(name))
    converted = nt.convert(copy.deepcopy(original))
    channels, *space = NETWORKS[name].sample
    # The last layers see one value a sample, and with two, their gradients are mostly rounding.
    x = image(4, channels, *[33 if space[0] == 224 else 8] * len(space))
    assert_same(converted, original, x)

    with operators() as counts:
        converted.float()(x.float())
    assert not {"batch_norm", "group_norm", "instance_norm"}.intersection(counts)
    assert not {"relu", "hardtanh", "leaky_relu"}.intersection(counts)
    assert list(statuses(converted).values()).count("fused") > len(statuses(converted)) / 2


@pytest.mark.parametrize("name", [name for name in NETWORKS if NETWORKS[name].sample[1] == 224])
def test_fold(name):
    original, x = randomized(NETWORKS[name].build()).eval(), image(1, 3, 32, 32)
    folded = nt.fold(copy.deepcopy(original))
    with torch.no_grad():
        assert_close(folded(x), original(x))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    if "densenet" not in name:
        assert set(statuses(folded).values()) == {"folded"}


def test_fold_reads_optional_layers_and_checkpointed_stages():
    import timm

    original, x = randomized(timm.create_model("regnety_002")).eval(), image(1, 3, 32, 32)
    folded = nt.fold(copy.deepcopy(original))
    assert_close(folded(x), original(x))
    assert set(statuses(folded).values()) == {"folded"}


def test_pretrained_resnet_predicts_the_same(pretrained_model):
    model = pretrained_model
    x = nn.functional.interpolate(torch.randn(8, 3, 7, 7), 224, mode="bicubic")
    with torch.no_grad():
        expected = model(x)
        for change in (nt.convert, nt.fold):
            found = change(copy.deepcopy(model))(x)
            assert_close(found, expected, rtol=1e-4, atol=1e-3)
            assert torch.equal(found.topk(5).indices, expected.topk(5).indices)
