"""Hand-written norms: those that `convert` proves, and near misses that it must not change."""

import collections
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import normkit.torch as nt
from comparing import assert_same, converted_pair, image, operators, statuses, step

PROVED, MISSED = [], []
SHAPE = (3, 6, 5, 6)
CONFIG = collections.UserDict(eps=0.01)


class Tensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.rand(6) + 0.5) for _ in range(2))
        self.register_buffer("mean", torch.randn(6))
        self.register_buffer("variance", torch.rand(6) + 0.5)
        self.cube = nn.Parameter(torch.rand(SHAPE[1:]))
        self.eps, self.size, self.dims = 0.01, 6, [-1]

    def whiten(self, x):
        return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + self.eps)


def listed(models):
    def add(forward):
        models.append(type(forward.__name__, (Tensors,), {"forward": forward}))
        return forward

    return add


proved, missed = listed(PROVED), listed(MISSED)


@proved
def rms_with_casts(self, x):
    kind = x.dtype
    x = x.to(torch.float64)
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return self.weight * x.to(kind)


@proved
def one_plus_weight(self, x):
    return (self.whiten(x.double()) * (1.0 + self.weight.double())).type_as(x)


@proved
def rms_by_sum_and_division(self, x):
    squares = torch.sum(x * x, -1) / x.shape[-1]
    return x / (squares + self.eps)[..., None] ** 0.5 * self.weight + self.bias


@proved
def normalize_times_a_root(self, x):
    return F.normalize(x, dim=1) * math.sqrt(self.size) * self.weight.view(-1, 1, 1)


@proved
def clamped_norm(self, x):
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True) * self.size**-0.5
    return x / norm.clamp(min=0.9) * self.weight


@proved
def layer_over_channels(self, x):
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    x = (x - u) / torch.sqrt(s + self.eps)
    return self.weight[:, None, None] * x + self.bias[:, None, None]


@proved
def layer_by_moments(self, x):
    mean = x.mean((2, 3), keepdim=True)
    return (x - mean) * ((x**2).mean((2, 3), keepdim=True) - mean**2 + self.eps).rsqrt()


@proved
def layer_by_unbiased_variance(self, x):
    variance, mean = torch.var_mean(x, -1, keepdim=True)
    return torch.addcmul(self.bias, (x - mean) * (variance + self.eps).rsqrt_(), self.weight)


@proved
def permuted(self, x):
    return (self.whiten(x.permute(0, 2, 3, 1)) * self.weight).permute(0, 3, 1, 2)


@proved
def branch_on_the_mode(self, x):
    eps = self.eps if self.training else 1.0
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()


@proved
def frozen(self, x):
    scale = self.weight.reshape(1, -1, 1, 1) * (self.variance.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
    return x * scale + (self.bias.reshape(1, -1, 1, 1) - self.mean.reshape(1, -1, 1, 1) * scale)


@missed
def weight_over_swapped_axes(self, x):
    x = x.transpose(1, 3)
    return (x * torch.rsqrt(x.square().mean((1, 2, 3), True) + 1) * self.cube).transpose(1, 3)


@missed
def eps_outside_the_root(self, x):
    return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)


@missed
def detached_statistic(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach() + self.eps)


@missed
def clamped_variance(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).clamp(min=1) + self.eps)


@missed
def variance_without_centring(self, x):
    return x * torch.rsqrt(x.var(-1, unbiased=False, keepdim=True) + self.eps)


@missed
def mean_and_variance_on_different_axes(self, x):
    return (x - x.mean(1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + self.eps)


@missed
def weight_along_another_axis(self, x):
    return self.whiten(x) * self.weight[:, None, None]


@missed
def weight_within_the_statistic(self, x):
    return self.whiten(x * self.weight)


@missed
def bias_before_the_weight(self, x):
    return (self.whiten(x) + self.bias) * self.weight


@missed
def statistic_broadcasts_elsewhere(self, x):
    return x * torch.rsqrt(x.pow(2).mean((0, 1, 2)) + self.eps)


@missed
def branch_on_data(self, x):
    return self.whiten(x) if x.mean() > 0 else x


@missed
def keeps_a_statistic(self, x):
    self.last = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(self.last + self.eps)


@missed
def changes_its_input(self, x):
    x += 0.0
    return self.whiten(x)


@missed
def rounds_on_purpose(self, x):
    return self.whiten(x).bfloat16().type_as(x)


@missed
def spectral_norm(self, x):
    return x / torch.linalg.norm(x, 2, (-2, -1), True).clamp(min=self.eps)


@missed
def variance_of_everything(self, x):
    return (x - x.mean(0)) / torch.sqrt(x.var(False) + self.eps)


@missed
def asks_for_its_history(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + (1 if x.grad_fn is None else 2))


@missed
def changes_a_member_of_a_tuple(self, x):
    moments = torch.var_mean(x, -1, keepdim=True)
    variance = moments[0]
    variance += self.eps
    return (x - moments[1]) / torch.sqrt(moments[0])


@missed
def reads_a_mapping(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + CONFIG["eps"])


@missed
def weight_times_zero(self, x):
    return self.whiten(x) * (1 + 0.0 * self.weight)


@missed
def weight_times_next_to_nothing(self, x):
    return self.whiten(x) * (1 + 1e-40 * self.weight)


def name(model):
    return model.__name__


def layouts(x):
    wide = torch.cat([x, x], -1)[..., : x.size(-1)]
    return x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT, wide


@pytest.mark.parametrize("norm", PROVED + MISSED, ids=name)
def test_computes_the_same_in_the_same_layout(norm):
    converted, original = converted_pair(nn.Sequential(norm(), nn.SiLU()))
    assert type(converted[0]) is norm
    x = image(*SHAPE)
    x[0] = 0
    assert_same(converted, original, x + (norm.__name__ == "eps_outside_the_root"))
    for layout in layouts(image(*SHAPE)):
        with torch.no_grad():
            assert_close(converted(layout), original(layout), check_stride=True)


@pytest.mark.parametrize("norm", PROVED, ids=name)
def test_a_proved_norm_runs_fused(norm):
    converted, _ = converted_pair(nn.Sequential(norm(), nn.SiLU()))
    with operators() as counts:
        converted(image(*SHAPE))
    assert not {"silu", "rsqrt", "sqrt", "mean", "pow", "div"}.intersection(counts)
    assert statuses(converted) == {"0": "fused"}


@pytest.mark.parametrize("norm", MISSED, ids=name)
def test_a_near_miss_is_listed_with_its_reason(norm):
    [entry] = nt.report(nt.convert(nn.Sequential(norm())), torch.randn(SHAPE))
    assert entry.status == "skipped"
    assert entry.detail.startswith("it is not proved to be a norm")


@pytest.mark.parametrize("data", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", PROVED, ids=name)
def test_the_type_is_kept_and_the_error_does_not_grow(norm, weights, data):
    original = nn.Sequential(norm()).to(weights)
    converted, x = nt.convert(copy.deepcopy(original)), torch.randn(SHAPE).to(data)
    found, expected = converted(x), original(x)
    exact = copy.deepcopy(original).double()(x.double())
    assert found.dtype == expected.dtype
    assert (found - exact).abs().max() <= (expected - exact).abs().max() + 1e-5


def test_what_the_proof_read_is_checked_at_each_call(monkeypatch):
    pair, x = converted_pair(nn.Sequential(PROVED[1]())), image(*SHAPE)
    changes = (
        lambda norm: setattr(norm, "eps", 2.0),
        lambda norm: setattr(norm, "weight", nn.Parameter(norm.weight[:, None, None] * 2)),
        lambda norm: monkeypatch.setattr(
            Tensors, "whiten", lambda _, x: x.sqrt().square().nan_to_num()
        ),
        lambda norm: setattr(norm, "whiten", torch.tanh),
    )
    for change in changes:
        for model in pair:
            model(x)
            change(model[0])
        assert_close(*(model(x) for model in pair))


@pytest.mark.parametrize("norm", [PROVED[5], PROVED[-1]], ids=name)
def test_an_input_that_the_original_does_not_save_may_change(norm):
    class Changing(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            x += y
            return x

    converted, original = converted_pair(Changing(norm()))
    for model in (converted, original):
        model.requires_grad_(False)
    x = image(*SHAPE)
    assert_close(step(converted, x), step(original, x))


class Halved(Tensors):
    def forward(self, x):
        return self.whiten(x) * self.weight

    def __getattr__(self, name):
        return super().__getattr__(name) * (0.5 if name == "weight" else 1)


class Hidden(Tensors):
    act = None

    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()

    def forward(self, x):
        return self.whiten(x) if self.act is None else self.act(self.whiten(x))


class ComparesLists(Tensors):
    def forward(self, x):
        return self.whiten(x) * (self.weight if self.dims == [-1] else self.bias)


class InDouble(Tensors):
    def forward(self, x):
        return self.whiten(x.double()).to(x.dtype)


class TinyFloor(Tensors):
    def forward(self, x):
        return F.normalize(x, dim=-1, eps=1e-20)


@pytest.mark.parametrize(
    ("norm", "scale"),
    [(Halved, 1), (Hidden, 1), (ComparesLists, 1), (InDouble, 1e20), (TinyFloor, 0)],
)
def test_python_and_the_types_keep_their_meaning(norm, scale):
    original, x = nn.Sequential(norm()), torch.randn(SHAPE) * scale
    assert_close(nt.convert(copy.deepcopy(original))(x), original(x))


def test_a_default_of_a_keyword_is_checked_at_each_call():
    class Keyword(Tensors):
        def forward(self, x, *, eps=0.01):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

    (converted, original), x = converted_pair(nn.Sequential(Keyword())), image(*SHAPE)
    converted(x)
    Keyword.forward.__kwdefaults__["eps"] = 1.0
    assert_close(converted(x), original(x))


def test_a_very_wide_near_miss_is_listed():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(65536))

        def forward(self, x):
            return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6)

    model = nt.fold(nn.Sequential(Wide()).eval())
    assert [entry.status for entry in nt.report(model)] == ["skipped"]
