"""Whatever a program may do with the original's tensors, it may do with a converted model's."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import normkit.torch as nt
from comparing import assert_same, converted_pair, operators, randomized


class Llama(nn.Module):
    def __init__(self, size=8, offset=0):
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.ones(size)), offset

    def forward(self, x):
        return (self.weight + self.offset) * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1))


class Channels(nn.Module):
    def __init__(self, size=8):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return self.weight[:, None, None] * centred / (centred.pow(2).mean(1, True) + 1).sqrt()


class Block(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.norm, self.linear = norm or nn.LayerNorm(8), nn.Linear(8, 8)
        self.gate = nn.Parameter(torch.rand(8))


class Summing(Block):
    def forward(self, x):
        total = x + self.linear(x)
        return self.norm(total), total


class Gating(Block):
    def forward(self, x):
        total = x + self.gate * self.linear(x)
        return self.norm(total) * (1 + self.gate) + self.gate, total


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, Llama])
@pytest.mark.parametrize("block", [Summing, Gating])
def test_a_fused_sum_has_its_whole_gradient(block, norm, checkpointed):
    def gradients(model):
        y, total = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        [by_total] = torch.autograd.grad(y.sin().sum(), total, retain_graph=True)
        total.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        total.retain_grad()
        (y.sin() + total.cos()).sum().backward()
        return by_total, total.grad, [p.grad for p in model.parameters()]

    (converted, original), x = converted_pair(block(norm(8))), torch.randn(4, 8).double()
    assert_close(gradients(converted), gradients(original))
    with operators() as counts:
        converted(x)
    assert not counts["add"]


class ChangingInput(Block):
    def forward(self, x):
        x += self.linear(self.norm(x))
        return x


class ChangingSum(Block):
    def forward(self, x):
        total = x + x
        total += self.linear(self.norm(total))
        return total


class ChangingModulation(Block):
    def forward(self, x):
        scale, shift, residual = self.linear(x), self.linear(x), self.linear(x)
        y = F.silu(self.norm(x) * (1 + scale) + shift + residual)
        return scale.mul_(2) + shift.mul_(2) + residual.mul_(2) + y


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, Llama])
@pytest.mark.parametrize("block", [ChangingInput, ChangingSum, ChangingModulation])
def test_what_the_original_does_not_save_may_change(block, norm, dtype, has_gradient):
    def gradient(model):
        y = model(x.clone())
        if norm is Llama:
            # It saves the weight's sum with the offset.
            model.norm.weight.detach().add_(0)
        try:
            y.sum().backward()
        except RuntimeError as error:
            assert "inplace operation" in str(error)
            return None
        return model.norm.weight.grad

    original = block(norm(8, offset=1) if norm is Llama else norm(8)).to(dtype)
    x = torch.randn(4, 8, dtype=dtype, requires_grad=has_gradient)
    expected, found = gradient(original), gradient(nt.convert(copy.deepcopy(original)))
    if expected is not None:
        assert (found - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


class Ordered(Block):
    """Each right side changes what the left side reads."""

    def halve(self, x, unused):
        return x.mul_(0.5)

    def forward(self, x):
        first = self.norm(self.gate.detach() * x + self.halve(x, None))
        return first + F.relu(self.norm(x.detach()).add(self.halve(x, None))).detach()


class TwoUpdates(Block):
    def forward(self, x):
        return F.relu(self.norm(x).add(self.norm(x + 10)))


def test_a_left_side_runs_before_a_right_side_that_acts():
    x = torch.randn(4, 8).double()
    assert_same(*converted_pair(Ordered()), x)
    assert_same(*converted_pair(TwoUpdates(nn.BatchNorm1d(8))), x)


class Residual(Block):
    def forward(self, x):
        return self.norm(x) + x


@pytest.mark.parametrize("shape", [(2, 1, 3, 4), (1, 4, 3, 5), (2, 4, 1, 1), (2, 4, 1, 3)], ids=str)
def test_axes_of_size_one_leave_the_format_as_it_was(shape):
    def format_of(y):
        # A convolution reads the strides of such axes.
        return y.is_contiguous(), F.conv2d(y, torch.ones(2, channels, 1, 1), padding=1).stride()

    channels, size = shape[1], shape[-1]
    norms = [nn.BatchNorm2d(channels), nn.GroupNorm(1, channels), FrozenBatchNorm2d(channels)]
    norms += [nn.LayerNorm(size), nn.RMSNorm(size), Llama(size), Channels(channels)]
    norms += [nn.InstanceNorm2d(channels)] * (size > 1)
    for norm, order in itertools.product(norms, itertools.permutations(range(4))):
        x = torch.randn([shape[axis] for axis in order]).permute(*map(order.index, range(4)))
        for original in nn.Sequential(norm), nn.Sequential(norm, nn.ReLU()), Residual(norm):
            found = nt.convert(copy.deepcopy(original))(x)
            assert format_of(found) == format_of(original(x)), (original, x.stride())


class Transposing(Block):
    def forward(self, x):
        return F.relu(self.norm(x).transpose(1, 2))


@pytest.mark.parametrize("model", [nn.Sequential(Channels()), Transposing(nn.BatchNorm2d(8))])
def test_an_output_made_without_gradients_may_join_a_graph(model):
    model, x = nt.convert(randomized(copy.deepcopy(model))), torch.randn(2, 3, 3, 8).double()
    with torch.no_grad():
        y = model(x.permute(0, 3, 1, 2))
    y += (position := torch.ones(1, requires_grad=True))
    y.sum().backward()
    assert position.grad == y.numel()


class GateFirst(Block):
    def forward(self, x):
        total = x.transpose(0, 1).contiguous().transpose(0, 1) * x + x
        return self.norm(total), total


class NormLast(Block):
    def forward(self, x):
        x = x.transpose(1, 2)
        return (x + self.norm(x),)


class CastWithFormat(Block):
    def forward(self, x):
        return (self.norm(x.view(3, 5, 2, 4)).float(memory_format=torch.channels_last),)


class ShapeAfterChange(Block):
    def forward(self, x):
        y = self.norm(x)
        return (F.silu(y).unsqueeze_(0) * y.size(0),)


@pytest.mark.parametrize(
    "model",
    [
        GateFirst(),
        NormLast(nn.BatchNorm1d(8)),
        CastWithFormat(nn.BatchNorm2d(5)),
        ShapeAfterChange(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_each_output_has_its_values_and_its_strides(model):
    converted, x = nt.convert(copy.deepcopy(model)), torch.randn(3, 5, 8)
    assert_close(converted(x), model(x), check_stride=True)


def test_passes_on_either_route_may_share_one_backward_pass():
    def gradient(model):
        with model[0].register_forward_hook(lambda *_: None):
            first = model(x)
        return torch.autograd.grad((first * model(2 * x)).sum(), x)

    x = torch.randn(5, 8, dtype=torch.float64, requires_grad=True)
    converted, original = converted_pair(nn.Sequential(nn.BatchNorm1d(8), nn.Tanh()))
    assert_close(gradient(converted), gradient(original))


@pytest.mark.parametrize("norm", [FrozenBatchNorm2d(8), Llama()], ids=["frozen", "rms"])
def test_a_weight_that_the_original_does_not_save_may_change(norm):
    def gradient(model):
        y = model(x)
        model[1].weight.detach().mul_(2)
        return torch.autograd.grad(y.sin().sum(), x)

    x = torch.randn(2, 8, 3, 8, dtype=torch.float64, requires_grad=True)
    converted, original = converted_pair(nn.Sequential(nn.Linear(8, 8), norm, nn.ReLU()))
    assert_close(gradient(converted), gradient(original))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nt.BatchNorm1d, nt.LayerNorm, nt.RMSNorm])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_weight_in_the_instance_hides_the_parameter(norm, layer):
    model, x = nt.convert(nn.Sequential(nn.Linear(8, 8, bias=False), norm(8))), torch.randn(4, 8)
    vars(model[layer])["weight"] = torch.zeros_like(model[layer].weight)
    assert not model(x).any()


def test_prelu_gives_the_type_of_autocast():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), FrozenBatchNorm2d(4), nn.PReLU(4))
    with torch.autocast("cpu"):
        assert nt.convert(model)(torch.randn(2, 4, 3, 3)).dtype == torch.bfloat16
