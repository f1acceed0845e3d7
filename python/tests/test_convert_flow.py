"""`convert` on methods that must fuse, and on methods whose meaning a careless fusion changes."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from comparing import Parts, assert_same, converted_pair, image, operators

FUSING, TRICKY = [], []


def listed(models):
    def add(forward):
        models.append(type(forward.__name__, (Parts,), {"forward": forward}))
        return forward

    return add


fuses, tricky = listed(FUSING), listed(TRICKY)


@fuses
def nested(self, x):
    return self.conv(self.act(self.bn(x)))


@fuses
def residual_block(self, x):
    identity = x
    out = self.act(self.bn(self.conv(x)))
    out = self.other_bn(out)
    if self.absent is not None:
        out = self.absent(out)
    if self.other_conv is not None:
        identity = self.other_conv(x)
    out += identity
    out = self.act(out)
    return out


@fuses
def residual_first(self, x):
    return F.relu(x + self.bn(self.conv(x)))


@fuses
def shortcut_in_the_sum(self, x):
    out = self.bn(x)
    out += self.conv(x)
    return torch.relu(out)


@fuses
def in_place_statements(self, x):
    out = self.bn(x)
    out.add_(x)
    self.act(out)
    y = self.other_bn(out)
    F.relu(y, inplace=True)
    return y


@fuses
def tensor_method(self, x):
    return self.bn(x).relu_()


@fuses
def functions_with_settings(self, x):
    x = F.leaky_relu(self.bn(x), 0.2)
    x = F.elu(self.other_bn(x), alpha=0.5)
    return F.gelu(F.group_norm(x, 2), approximate="tanh")


@fuses
def under_another_name(self, x):
    normalized = self.bn(x)
    y = self.act(normalized)
    return y * 2


@fuses
def layers_from_a_loop(self, x):
    for norm in (self.bn, self.other_bn):
        x = self.act(norm(x))
    return x


@fuses
def within_larger_expressions(self, x):
    with torch.enable_grad():
        y = self.bn(x)
        y = self.act(y).flip(0) * 2
    y = self.other_bn(y)
    return y.relu()[0], x


@fuses
def optional_norm(self, x, normalize=True):
    if normalize:
        x = self.bn(x)
    return F.silu(x)


@tricky
def output_read_twice(self, x):
    y = self.bn(x)
    return F.relu(y) + y


@tricky
def output_returned(self, x):
    y = self.bn(x)
    z = F.relu(y)
    return y, z


@tricky
def alias_sees_the_activation(self, x):
    y = self.bn(x)
    alias = y
    y = self.act(y)
    return alias, y


@tricky
def name_sees_the_activation(self, x):
    y = self.bn(x)
    z = self.act(y)
    return y * 2 + z


@tricky
def activation_is_discarded(self, x):
    y = self.bn(x)
    F.relu(y)
    y.sigmoid()
    return y


@tricky
def add_changes_the_input(self, x):
    x += self.bn(self.conv(x.clone()))
    return F.relu(x)


@tricky
def residual_changes_later(self, x):
    skip = x * 2
    y = F.silu(self.bn(x) + skip)
    skip += y
    return skip


@tricky
def residual_changes_between(self, x):
    skip = x * 2
    y = self.bn(x) + skip
    skip = self.act(skip)
    return F.relu(y), skip


@tricky
def residual_broadcasts(self, x):
    skip = x.mean((2, 3), keepdim=True)
    return F.relu(self.bn(x) + skip), F.relu(self.other_bn(skip) + x)


@tricky
def residual_of_other_kinds(self, x):
    narrow, number = x.float(), 2
    return F.relu(self.bn(x) + narrow), F.relu(number + self.bn(x)), self.bn(x).add(x, alpha=3)


@tricky
def residual_sets_the_layout(self, x):
    skip = x.transpose(2, 3)
    return F.relu(skip + self.bn(x)).transpose(2, 3).view(-1)


@tricky
def two_adds(self, x):
    y = self.bn(x)
    y += y
    z = self.other_bn(x) + x + y
    return self.act(z)


@tricky
def branch_on_data(self, x):
    y = self.bn(x)
    if y.sum() > 0:
        y = F.relu(y)
    if x[0, 0, 0, 0] > 0:
        return F.relu(self.other_bn(y))
    return self.other_bn(y)


@tricky
def branch_on_mode(self, x):
    y = self.bn(x)
    if self.training:
        y = F.relu(y)
    return y


@tricky
def branch_on_state(self, x):
    y = self.bn(x)
    if self.bn.num_batches_tracked > 0:
        y = F.relu(y)
    return y


@tricky
def branch_renames(self, x):
    y = self.bn(x)
    if self.training:  # noqa: SIM108
        z = self.act(y)
    else:
        z = x
    return z


@tricky
def branch_overwrites(self, x):
    y = self.bn(x)
    if self.training:
        y = x * 2
    y = self.act(y)
    return y


@tricky
def dropout_between(self, x):
    return F.silu(self.drop(self.bn(x)))


@tricky
def output_unused(self, x):
    y = self.bn(x)  # noqa: F841
    return self.act(self.other_bn(x))


@tricky
def one_norm_twice(self, x):
    shifted = x + 1
    y = self.bn(x)
    skip = self.bn(shifted)
    y += skip
    return self.act(y)


@tricky
def mode_changes_between(self, x):
    with torch.no_grad():
        y = self.bn(x)
    y = y + x
    z = self.other_bn(x)
    self.other_bn.train(not self.other_bn.training)
    z = self.act(z)
    return F.relu(y), z


@tricky
def read_in_the_next_round(self, x):
    y, total = x, 0
    for _ in range(2):
        total = total + y
        y = self.bn(x)
        x = F.relu(y)
    return total, x


@tricky
def read_by_a_closure(self, x):
    def peek():
        return y

    y = self.bn(x)
    z = F.relu(y)
    return peek(), z


@tricky
def read_through_locals(self, x):
    y = self.bn(x)
    z = F.relu(y)
    return locals()["y"], z


@tricky
def read_after_an_error(self, x):
    y = x
    try:
        y = self.bn(x)
        y = self.absent(y)
    except TypeError:
        pass
    with contextlib.suppress(TypeError):
        y = self.other_bn(y)
        y = self.absent(y)
    return F.relu(self.bn(y))


@tricky
def hook_on_the_output(self, x):
    y = self.bn(x)
    y.register_hook(lambda gradient: gradient * 2)
    return F.relu(y)


@tricky
def views_of_the_output(self, x):
    last = x.contiguous(memory_format=torch.channels_last)
    y = F.relu(F.instance_norm(last)).view(3, -1)
    return y, self.act(self.bn(x.transpose(2, 3))).view(3, -1), F.dropout(self.bn(last))


@tricky
def checkpointed(self, x):
    return checkpoint(lambda x: F.relu(F.group_norm(x, 2)), x, use_reentrant=False)


def name(model):
    return model.__name__


@pytest.mark.parametrize("model", FUSING + TRICKY, ids=name)
def test_computes_the_same(model, engine_only):
    converted, original = converted_pair(model())
    x = image()
    assert_same(converted, original, x)
    assert_same(converted, original, -x)


@pytest.mark.parametrize("model", FUSING, ids=name)
def test_leaves_no_norm_add_or_activation_to_pytorch(model):
    converted, _ = converted_pair(model())
    with operators() as counts:
        converted(image())
    unfused = {"batch_norm", "group_norm", "add", "relu", "leaky_relu", "elu", "gelu", "silu"}
    assert not unfused.intersection(counts)


def test_an_optional_argument_still_decides():
    converted, original = converted_pair(next(m for m in FUSING if name(m) == "optional_norm")())
    assert_same(converted, original, image(), normalize=False)


@pytest.mark.parametrize(
    "activation",
    [
        nn.LeakyReLU(0.3),
        nn.ReLU6(),
        nn.Hardtanh(-1, 1),
        nn.PReLU(4),
        nn.ELU(0.7),
        nn.Sigmoid(),
        nn.Tanh(),
        nn.Hardswish(),
        nn.SiLU(inplace=True),
        nn.GELU("tanh"),
        nn.Mish(),
        nn.Identity(),
    ],
    ids=repr,
)
def test_each_activation(activation):
    for model in FUSING[:2]:
        assert_same(*converted_pair(model(activation)), image())
