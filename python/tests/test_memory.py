"""`save_memory` drops saved tensors, and gives the gradients that it would without."""

import contextlib
import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as nt
from comparing import held_bytes


class Residual(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), norm(4)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


class DenseLayer(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(channels), nn.Conv2d(channels, 2, 1)

    def forward(self, features):
        return self.conv(F.relu(self.norm(torch.cat(features, -3))))


class Dense(nn.Module):
    def __init__(self, layers=10, between=lambda features: None):
        super().__init__()
        self.first, self.between = nn.Conv2d(4, 4, 1), between
        self.layers = nn.ModuleList(DenseLayer(4 + 2 * index) for index in range(layers))

    def forward(self, x):
        features = [self.first(x)]
        for layer in self.layers:
            features.append(layer(features))
            self.between(features)
        return features[-1]


class Then(nn.Module):
    """A norm, a function of its output, and a layer that saves the result."""

    def __init__(self, function, channels=4):
        super().__init__()
        self.first, self.norm = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)
        self.function, self.last = function, nn.Conv2d(channels, 4, 1)

    def forward(self, x):
        return self.last(self.function(F.silu(self.norm(self.first(x)))))


def chain(*layers):
    return nn.Sequential(nn.Conv2d(4, 4, 1), *layers, nn.Conv2d(4, 4, 1))


class Own(nn.Module):
    """normkit's own layers, in a method that `convert` has no need to rewrite."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.linears = norm, nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x):
        x = x.reshape(-1, 8)
        for linear in self.linears:
            x = self.norm(linear(x))
        return x


# Each with the most that it may keep, as a share of what it keeps without the option.
MODELS = {
    "batch": (lambda: chain(nn.BatchNorm2d(4), nn.ReLU6()), 0.55),
    "instance": (lambda: chain(nn.InstanceNorm2d(4, affine=True), nn.PReLU(4)), 0.55),
    "view": (lambda: nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 2)), 0.55),
    "residual": (lambda: chain(*(Residual() for _ in range(6))), 0.6),
    "deep": (lambda: chain(*(Residual() for _ in range(60))), 0.6),
    "dense": (Dense, 0.15),
    "product": (lambda: Then(lambda y: y * y.mean((2, 3), keepdim=True)), 0.4),
    "gelu": (lambda: Then(F.gelu), 0.4),
    "pooled": (lambda: Then(lambda y: F.avg_pool2d(y, 2)), 0.5),
    "enlarged": (lambda: Then(lambda y: F.interpolate(y, scale_factor=2)), 0.45),
    "joined": (lambda: Then(lambda y: torch.cat([y, y.detach() + 1, y], 1), 12), 0.55),
    "sliced": (lambda: Then(lambda y: y[:, 1:3].mT, 2), 0.55),
    "rms": (lambda: Own(nt.RMSNorm(8, activation="gelu")), 0.6),
    "data": (lambda: Own(nt.DataNorm(8, decay=0.5, affine=True)), 0.6),
    "noise": (lambda: Own(nt.BatchNormReLU(8, noise=0.3)), 0.6),
}


def pair(make):
    model = make()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 4)
    return nt.convert(copy.deepcopy(model), save_memory=True), nt.convert(model)


def sample():
    return torch.randn(4, 4, 32, 32, generator=torch.Generator().manual_seed(2))


def trained(model, x=None, run=lambda model, x: model(x).square().sum().backward()):
    torch.manual_seed(1)
    x = (sample() if x is None else x.clone()).requires_grad_()
    run(model, x)
    return x.grad, [parameter.grad for parameter in model.parameters()], model.state_dict()


def assert_same_bits(make, **options):
    assert_close(*(trained(model, **options) for model in pair(make)), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_same_bits(name, layout):
    assert_same_bits(MODELS[name][0], x=sample().contiguous(memory_format=layout))


@pytest.mark.parametrize("name", MODELS)
def test_less_is_kept_and_nothing_afterwards(name):
    (make, share), x = MODELS[name], sample()
    saving, plain = pair(make)
    kept = [held_bytes(lambda model=model: model(x).sum())[1] for model in (saving, plain)]
    assert kept[0] <= share * kept[1]

    def step():
        loss = saving(x).sum()
        loss.backward()
        saving.zero_grad()
        return loss

    gc.disable()
    try:
        assert held_bytes(step)[1] < 100
        assert held_bytes(lambda: saving(x).sum().item())[1] < 100
    finally:
        gc.enable()


def twice(model, x):
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def in_parts(model, x):
    loss = model(x).square().sum()
    for parameter in model.parameters():
        [parameter.grad] = torch.autograd.grad(loss, parameter, retain_graph=True)


def penalty(model, x):
    [slope] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()


def autocast(model, x):
    with torch.autocast("cpu"):
        model(x).square().sum().backward()


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        y = model(x)
    y.square().sum().backward()


def checkpointed(reentrant):
    return lambda model, x: checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()


def transformed(model, x):
    x.grad = torch.func.grad(lambda x: model.eval()(x).square().sum())(x).detach()


def compiled(model, x):
    torch.compiler.reset()
    torch.compile(model, backend="eager")(x).square().sum().backward()


USES = [
    twice,
    in_parts,
    penalty,
    autocast,
    offloaded,
    *map(checkpointed, (True, False)),
    transformed,
]


@pytest.mark.parametrize("run", USES)
@pytest.mark.parametrize("name", ["residual", "dense", "product"])
def test_other_ways_to_differentiate(name, run):
    assert_same_bits(MODELS[name][0], run=run)


def test_it_steps_aside_for_the_compiler():
    assert_same_bits(MODELS["batch"][0], run=compiled)


def test_a_partial_backward_pass_leaves_nothing_made():
    model, _ = pair(MODELS["residual"][0])
    loss = model(sample()).sum()

    def partial():
        torch.autograd.grad(loss, model[-1].weight, retain_graph=True)

    assert held_bytes(partial)[1] == 0


def test_an_input_whose_own_graph_is_spent():
    def run(model, x):
        x = nt.GroupNorm(2, 4)(x).exp()[[1, 0]]
        x.sum().backward()
        model(x).square().sum().backward(inputs=list(model.parameters()))

    assert_same_bits(MODELS["residual"][0], run=run)


def test_data_parallel(tmp_path):
    def run(model, x):
        parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        parallel(x).square().sum().backward()

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert_same_bits(MODELS["residual"][0], run=run)
    finally:
        torch.distributed.destroy_process_group()


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nt.LayerNorm(32, activation="silu"), nn.Linear(32, 32)
        self.masked = nt.BatchNorm2d(4, activation="tanh")

    def forward(self, x):
        y, scale = self.linear(x), x[:, :1, :1]
        for _ in range(3):
            y, x = self.norm(x, branch=self.linear(y), gate=scale, scale=scale, shift=x.sin())
        return self.linear(self.masked(self.linear(y), residual=y, mask=x[:, :1] > 0))


def test_modulated_and_masked_norms():
    assert_same_bits(Modulated)


def invisibly(change):
    def changed(y):
        with torch.no_grad():
            change(y)
        return y

    return changed


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.mul_(2),
        invisibly(lambda y: y[0, 0, 1, 1].add_(5)),
        invisibly(lambda y: y.data.sign_()),
        invisibly(lambda y: setattr(y, "data", y.sign())),
    ],
)
def test_an_output_that_is_changed_before_its_use_is_kept(change):
    assert_same_bits(lambda: Then(change))


def test_a_part_that_changes_between_concatenations():
    assert_same_bits(lambda: Dense(4, invisibly(lambda parts: parts[1][0, 0, 1, 1].add_(5))))


@pytest.mark.parametrize("target", ["x", "x.data", "y", "weight", "bias", "bias.data"])
def test_a_change_between_the_passes_raises_or_is_harmless(target):
    saving, plain = pair(lambda: chain(nn.BatchNorm2d(4), nn.SiLU()))
    expected, seen = trained(plain)[1], {"weight": saving[1].weight, "bias": saving[1].bias}
    saving[0].register_forward_hook(lambda _, inputs, output: seen.update(x=output))
    saving[3].register_forward_hook(lambda _, inputs, output: seen.update(y=inputs[0]))
    loss = saving(sample()).square().sum()
    name, _, through = target.partition(".")
    with torch.no_grad():
        (seen[name].data if through else seen[name]).add_(1)
    seen.clear()
    raises = name in ("x", "weight")
    error = pytest.raises(RuntimeError, match="modified by an inplace operation")
    with error if raises else contextlib.nullcontext():
        loss.backward()
        assert_close(
            [parameter.grad for parameter in saving.parameters()], expected, rtol=0, atol=0
        )


def test_the_output_is_freed_with_its_last_reference():
    model, _ = pair(lambda: chain(nn.BatchNorm2d(4), nn.ReLU()))
    seen = []
    model[3].register_forward_pre_hook(
        lambda _, y: seen.append(StorageWeakRef(y[0].untyped_storage()))
    )
    output = model(sample())
    assert output.requires_grad
    assert seen[0].expired()


def test_the_setting_is_plain_data():
    model, _ = pair(MODELS["batch"][0])
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    x = sample()

    def kept(model):
        return held_bytes(lambda: model(x).sum())[1]

    assert kept(torch.load(stream, weights_only=False)) == kept(copy.deepcopy(model)) == kept(model)
    before = kept(model)
    assert kept(nt.convert(nt.revert(model))) > 1.5 * before
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_a_saved_tensor_keeps_its_attributes():
    class Tagged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.scale = 2.0
            ctx.save_for_backward(x)
            return x * x.scale

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0].scale

    class Model(nn.Sequential):
        def forward(self, x):
            return Tagged.apply(self[0](x))

    model = nt.convert(Model(nn.BatchNorm1d(3)), save_memory=True)
    model(torch.randn(4, 3)).sum().backward()
    assert model[0].bias.grad.tolist() == [8.0] * 3


@pytest.mark.parametrize("size", [4, 128])
def test_nothing_is_made_from_a_parameter_that_sharding_may_free(size):
    class Gated(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x) * self.gate)

    model = Gated(nn.LayerNorm([2, size, size]), nn.Conv2d(2, 2, 1))
    model.gate = nn.Parameter(torch.randn(2, size, size))
    x = torch.randn(2, 2, size, size)
    expected = torch.autograd.grad(model(x).sum(), model[1].weight)
    loss = nt.convert(model, save_memory=True)(x).sum()
    for parameter in (model.gate, model[0].weight):
        parameter.data.fill_(torch.nan)
    assert_close(torch.autograd.grad(loss, model[1].weight), expected, rtol=1e-4, atol=1e-2)
