"""Without gradients, a converted model writes over a tensor that nothing else has seen."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from comparing import Parts, converted_pair, image
from normkit.torch._convert.reporting.trial import peak_bytes
from test_convert import stack


def test_an_input_is_overwritten_only_if_nothing_else_has_seen_it():
    converted, original = converted_pair(stack().eval())
    x, seen = image(), []
    converted[0].register_forward_hook(lambda _, __, y: seen.append(y))
    with torch.no_grad():
        converted(x)
        assert_close(seen[0], original[0](x))


class Joined(Parts):
    def forward(self, x, out=None, keeps=False):
        joined = torch.cat([x[:, :1], x[:, 1:]], 1, **({} if out is None else {"out": out}))
        if keeps:
            return self.act(self.bn(joined)), joined
        return self.act(self.bn(joined)), out


class JoinedOnce(Parts):
    def forward(self, parts):
        return self.act(self.bn(torch.cat(parts, 1)))


@torch.no_grad()
def test_a_concatenation_is_overwritten_only_if_nothing_else_has_seen_it():
    converted, original = converted_pair(Joined().eval())
    x = image()
    for options in ({}, {"keeps": True}, {"out": torch.empty_like(x)}):
        found = copy.deepcopy(converted(x, **options))
        assert_close(found, original(x, **options))

    converted, original = converted_pair(JoinedOnce().eval())
    before, expected = x.clone(), original([x])
    assert_close((converted([x]), x), (expected, before))
    assert peak_bytes(lambda: converted([x]), x.device) == x.nbytes


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.drop, self.norm = nn.Linear(5, 5), nn.Dropout(), nn.LayerNorm(5)


class FreshFirst(Dense):
    def forward(self, x):
        return self.norm(self.drop(self.dense(x)) + x)


class FreshSecond(Dense):
    def forward(self, x):
        total = x + self.dense(x)
        return self.norm(total), total


class ReadLater(Dense):
    def forward(self, x):
        branch = self.dense(x)
        y = self.norm(branch + x)
        return y, branch


class ReadTwice(Dense):
    def forward(self, x):
        branch = self.dense(x)
        return self.norm(branch + branch)


@torch.no_grad()
@pytest.mark.parametrize("kind", [FreshFirst, FreshSecond, ReadLater, ReadTwice])
def test_a_total_overwrites_a_term_only_if_nothing_else_has_seen_it(kind):
    converted, original = converted_pair(kind().eval())
    x = image()
    before = x.clone()
    assert_close((converted(x), x), (original(x), before))
    tensors = 2 if kind in (FreshFirst, FreshSecond) else 3
    assert peak_bytes(lambda: converted(x), x.device) == tensors * x.nbytes
