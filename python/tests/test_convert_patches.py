"""Decorators, wrappers and patches take effect in a converted model."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as nt
from comparing import (
    Parts,
    assert_same,
    converted_pair,
    image,
    operators,
    randomized,
    statuses,
    step,
)
from programs import load
from test_convert import Block, is_fused, stack


def scaled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) * 2

    return wrapper


def unnamed(function):
    def wrapper(self, x):
        return function(self, x + 1)

    return wrapper


class Decorated(Parts):
    @torch.enable_grad()
    @scaled
    @unnamed
    def forward(self, x):
        return self.__finish(self.bn(x))

    def __finish(self, x):
        return self.act(x)


def checkpointed(function):
    @functools.wraps(function)
    def wrapper(self, x, how):
        if how == "partial":
            return checkpoint(functools.partial(function, self), x, use_reentrant=True)
        return checkpoint(function, self, x, use_reentrant=False)

    return wrapper


class Checkpointed(Parts):
    @checkpointed
    def forward(self, x):
        return self.conv(self.act(self.bn(x)))


class CallsCheckpointed(Checkpointed):
    def forward(self, x, how):
        return super().forward(x, how) * 2


def bound(function):
    @functools.wraps(function)
    def wrapper(self, x):
        return functools.partial(function, self)(x)

    return wrapper


class Shifted(Parts):
    @bound
    def forward(self, x, shift=0):
        return self.act(self.bn(x)) + shift


@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("how", ["partial", "arguments"])
@pytest.mark.parametrize("kind", [Checkpointed, CallsCheckpointed])
def test_a_decorator_may_hand_its_method_to_a_checkpoint(kind, how, save_memory):
    original = randomized(kind()).eval()
    converted, x = nt.convert(copy.deepcopy(original), save_memory=save_memory), image()
    with operators() as counts:
        found = step(converted, x, how=how)
    assert not {"relu", "batch_norm"}.intersection(counts)
    assert_close(found, step(original, x, how=how))
    step(converted.train(), x, how=how)
    assert converted.bn.num_batches_tracked == 1


def test_a_decorated_method_follows_its_defaults(monkeypatch):
    converted, original = converted_pair(Shifted())
    assert_same(converted, original, image())
    monkeypatch.setattr(Shifted.forward.__wrapped__, "__defaults__", (3,))
    assert_same(converted, original, image())


def test_decorators_take_effect_and_the_method_fuses():
    converted, original = converted_pair(Decorated())
    assert_same(converted, original, image())
    assert is_fused(converted)
    assert statuses(converted)["bn"] == "fused"


@pytest.mark.parametrize(
    "patch",
    [
        mock.patch("torch.nn.functional.batch_norm", lambda x, *_, **__: x * 2),
        mock.patch("torch.batch_norm", lambda x, *_: x * 2),
        mock.patch("torch.relu_", torch.tanh),
        mock.patch.object(nn.BatchNorm2d, "forward", lambda _, x: x * 2),
        mock.patch.object(torch.Tensor, "__iadd__", lambda left, right: left - right),
        mock.patch.object(nn.BatchNorm2d, "_call_impl", lambda _, x: x * 2, create=True),
        mock.patch.object(Block, "_call_impl", lambda _, x: x * 2, create=True),
        mock.patch.object(Block, "bn", property(lambda _: torch.sin), create=True),
        mock.patch.object(Block, "__getattr__", lambda *_: torch.sin, create=True),
    ],
)
def test_a_function_patched_later_is_used(patch):
    converted, original = converted_pair(stack())
    assert_same(converted, original, image())
    with patch:
        assert_same(converted, original, image())


def test_patching_the_class_of_a_converted_module_reaches_its_original():
    converted, original = converted_pair(Block())
    kind, forward = type(converted), Block.forward
    kind.forward = scaled(kind.forward)
    try:
        assert_same(converted, original, image())
    finally:
        kind.forward = forward


def test_a_class_reloaded_in_place(tmp_path):
    source = "from comparing import Parts\nclass Net(Parts):\n def forward(s, x{}): return {}\n"
    old = load(source.format("", "s.act(s.bn(x))"), tmp_path / "before_reload.py").Net
    new = load(source.format(", k=2", "s.bn(x).tanh() * k"), tmp_path / "after_reload.py").Net
    converted, original = converted_pair(old())
    assert_same(converted, original, image())
    old.forward.__code__, old.forward.__defaults__ = new.forward.__code__, (2,)
    assert_same(converted, original, image(), k=3)
    assert is_fused(converted)


class Patches(Parts):
    def forward(self, x):
        x = self.act(self.bn(x))
        with mock.patch("torch.batch_norm", lambda x, *_: x * 2):
            x = self.act(self.bn(x))
        x = self.act(self.bn(x))
        patch = mock.patch("torch.relu_", torch.tanh)
        patch.start()
        x = self.act(self.bn(x))
        patch.stop()
        return x


def test_a_patch_made_within_the_method_is_used():
    assert_same(*converted_pair(Patches()), image())


def test_a_forward_that_a_removed_hook_has_left_is_no_obstacle():
    model = Block().double()
    for module in model.modules():
        module.forward = module.forward
    assert is_fused(nt.convert(model))


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_a_wrapped_forward_is_reported_and_reverted(is_converted_first):
    model = (nt.convert(Block()) if is_converted_first else Block()).double()
    model.forward = scaled(model.forward)
    assert is_fused(nt.convert(model)) == is_converted_first
    assert statuses(model)["bn"] == ("fused" if is_converted_first else "skipped")
    assert not is_fused(nt.revert(model))
