"""A converted class passes for its original, and takes changes as that would."""

import abc
import inspect
import pickle
import typing
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import normkit.torch as nt
from comparing import (
    assert_same,
    converted_pair,
    image,
)
from test_convert import Block, is_fused


def test_a_converted_class_passes_for_its_original():
    kind = type(nt.convert(Block()))
    assert kind is type(nt.convert(Block()))
    assert (kind, repr(kind), kind.forward) == (Block, repr(Block), Block.forward)
    assert {Block: 1}[kind]
    assert isinstance(Block(), kind)
    assert pickle.loads(pickle.dumps(kind)) is Block


class Registered(Block, abc.ABC):
    subclasses = 0

    def __init_subclass__(cls):
        Registered.subclasses += 1


def test_a_base_class_hears_of_no_subclass():
    converted, original = converted_pair(Registered())
    assert_same(converted, original, image())
    assert not issubclass(int, Registered)
    assert Registered.subclasses == 0


@pytest.mark.parametrize("first", [abc.ABC, typing.Generic[typing.AnyStr]])
def test_the_first_base_may_have_no_attributes(first):
    class Mixed(first, Block):
        pass

    converted, original = converted_pair(Mixed())
    assert_same(converted, original, image())
    assert is_fused(converted)
    assert type(nt.revert(converted)) is Mixed
    assert "__init_subclass__" not in vars(Mixed)


class Scales(Block):
    factor = 1


class ScalesMore(Scales):
    factor = 2

    def forward(self, x, /, shift=0, *rest, power: int = 1, **more):
        return (super().forward(x) * self.factor + shift + len(rest) + len(more)) ** power


def test_a_method_keeps_its_parameters(monkeypatch):
    (converted, original), x = converted_pair(ScalesMore()), image()
    assert inspect.getfullargspec(converted.forward) == inspect.getfullargspec(original.forward)
    assert_same(converted, original, x)
    assert_close(converted(x, 1, 2, power=2, x=0), original(x, 1, 2, power=2, x=0))
    monkeypatch.setattr(ScalesMore.forward, "__defaults__", (3,))
    assert_close(converted(x), original(x))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("factor", 5),
        ("forward", lambda _, x: x),
        ("_load_from_state_dict", id),
    ],
)
def test_a_patch_through_the_converted_class_is_undone(name, value):
    converted, original = converted_pair(ScalesMore())
    before = dict(vars(ScalesMore))
    with mock.patch.object(type(converted), name, value):
        with mock.patch.object(type(converted), name, None):
            pass
        assert vars(ScalesMore)[name] is value
    assert vars(ScalesMore) == before
    assert_same(converted, original, image())


def test_a_converted_class_may_hold_tensors():
    class Anchored(Block):
        anchors = torch.tensor(3)

    kind, values = type(nt.convert(Anchored())), torch.ones(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "anchors", None)
    assert Anchored.anchors == 3
    kind.cache, reference = (values,), weakref.ref(values)
    kind.cache = values = None
    assert reference() is None


def test_a_module_may_find_and_set_its_attributes_in_its_own_way():
    class Guarded(Block):
        def __getattribute__(self, name):
            found = super().__getattribute__(name)
            return (lambda x: found(x) - 1) if name == "forward" else found

        def __setattr__(self, name, value):
            assert name != "__class__"
            super().__setattr__(name, value)

    assert_same(*converted_pair(nn.Sequential(Guarded(), nn.ReLU())), image())


class HoldsTensor(Block):
    anchors = torch.empty(0)

    def forward(self, x):
        return super().forward(x) + self.anchors.sum()


def test_a_tensor_on_the_class():
    assert_same(*converted_pair(HoldsTensor()), image())


class AsksExactly(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x) * (2 if type(self.block) is Block else 3)


class NamesItself(Block):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


@pytest.mark.parametrize("build", [AsksExactly, lambda: nn.Sequential(NamesItself())])
def test_a_class_that_the_model_needs_is_kept_and_still_fuses(build):
    converted, original = converted_pair(build())
    assert_same(converted, original, image())
    assert is_fused(pickle.loads(pickle.dumps(converted)))
    assert b"normkit" not in pickle.dumps(nt.revert(converted))


def test_revert_reaches_a_class_derived_since():
    model = nt.convert(Block().double())
    model.gain = nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(model, "gain", nn.Tanh())
    assert is_fused(model)
    parametrize.remove_parametrizations(nt.revert(model), "gain")
    assert type(model) is Block
