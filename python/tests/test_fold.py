import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

import normkit.torch as nt
from comparing import Parts, image, operators, randomized, statuses, step


def folded_like(model, *inputs):
    """The model after `fold`, which must compute what it did."""
    original = randomized(model).eval()
    folded = nt.fold(copy.deepcopy(original))
    for x in inputs or [image()]:
        # A mode gets the folded weights, as a tracer does.
        for context in (torch.enable_grad, torch.no_grad, BaseTorchFunctionMode):
            with context():
                assert_close(folded(x), original(x))
    return folded


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_each_convolution(kind, rank, groups, bias):
    layer = getattr(nn, f"{kind}{rank}d")(4, 8, 2, groups=groups, bias=bias)
    model = nn.Sequential(layer, getattr(nn, f"BatchNorm{rank}d")(8), nn.ReLU())
    assert statuses(folded_like(model, image(2, 4, *[3] * rank))) == {"1": "folded"}


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_square_transposed_convolution_is_scaled_along_its_outputs(groups):
    model = nn.Sequential(nn.ConvTranspose2d(4, 4, 3, groups=groups), nn.BatchNorm2d(4)).eval()
    model[1].weight.data = torch.tensor([1.0, 2, 3, 4])
    x = image().float()
    expected = model(x)
    assert_close(nt.fold(model)(x), expected)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def test_a_linear_layer_on_rows_and_on_sequences():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    assert statuses(folded_like(model, image(5, 3), image(5, 4, 3))) == {"1": "folded"}
    folded_like(nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(4)), image(5, 4, 3))
    folded_like(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm2d(4)), image())
    folded_like(nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4)), image(3, 4))
    model[1].weight.data[0] = 0
    x = image(5, 4, 3)
    assert_close(nt.fold(copy.deepcopy(model))(x), model(x))


class Paired(Parts):
    def forward(self, x):
        y = self.conv(x)
        if self.bn is not None:
            y = self.bn(y)
        return self.act(self.other_bn(self.other_conv(y)) + x)


class CalledAlone(Parts):
    def forward(self, x):
        return self.bn(self.conv(x)), self.conv(x)


class OutputReadTwice(Parts):
    def forward(self, x):
        y = self.conv(x)
        return self.bn(y) + y


class OptionalNorm(Parts):
    def forward(self, x, normalize=False):
        y = self.conv(x)
        if normalize:
            y = self.bn(y)
        return y


class EitherConvolution(Parts):
    def forward(self, x, first=False):
        if first:  # noqa: SIM108
            y = self.conv(x)
        else:
            y = self.other_conv(x)
        return self.bn(y)


class OptionalConvolution(Parts):
    def forward(self, x, convolve=False):
        if convolve:
            x = self.conv(x)
        return self.bn(x)


class NormShared(Parts):
    def forward(self, x):
        return self.bn(self.conv(x)), self.bn(self.other_conv(x))


class WeightRead(Parts):
    def forward(self, x):
        return F.conv2d(self.bn(self.conv(x)), self.conv.weight)


class StatisticsRead(Parts):
    def forward(self, x):
        return self.bn(self.conv(x)) + self.bn.running_mean.sum()


class ByName(Parts):
    def forward(self, x, name="conv"):
        return self.bn(self.conv(x)), getattr(self, name)(x)


class ByConstantName(Parts):
    def forward(self, x):
        return self.bn(self.conv(x)), getattr(self, "conv", None)(x)


class Tied(Paired):
    def __init__(self):
        super().__init__()
        self.other_conv.weight = self.conv.weight


class Listed(Paired):
    def __init__(self):
        super().__init__()
        self.listed = [self.conv]

    def forward(self, x):
        return super().forward(x), self.listed[0](x)


class SecondEntry(Paired):
    def features(self, x):
        return self.conv(x)


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


class ReachesIn(Outer):
    def forward(self, x):
        return self.inner(x), self.inner.conv(x)


class Slices(Outer):
    def forward(self, x):
        return self.inner(x), self.inner[:1](x)


class Collects(Outer):
    def forward(self, x):
        return [x := layer(x) for layer in self.inner]


class LoopsIn(Outer):
    def forward(self, x):
        for index, block in enumerate(self.inner):
            x = block(x) + block[0](x) * index
        return x


class Loops(Outer):
    def forward(self, x):
        for block in self.inner:
            x = block(x)
        return x


def pair():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))


def test_pairs_in_methods_and_in_lists_fold():
    assert set(statuses(folded_like(Paired())).values()) == {"folded"}
    assert set(statuses(folded_like(Loops(nn.ModuleList([pair(), Paired()])))).values()) == {
        "folded"
    }


@pytest.mark.parametrize(
    "model",
    [
        CalledAlone(),
        OutputReadTwice(),
        OptionalNorm(),
        EitherConvolution(),
        OptionalConvolution(),
        NormShared(),
        WeightRead(),
        StatisticsRead(),
        ByName(),
        ByConstantName(),
        Tied(),
        Listed(),
        SecondEntry(),
        ReachesIn(Paired()),
        Slices(pair()),
        Collects(pair()),
        LoopsIn(nn.ModuleList([pair(), pair()])),
        nn.Sequential(*(shared := pair()), shared[0]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_layer_with_another_user_gives_that_user_the_same(model):
    folded = folded_like(model)
    assert_close(folded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_every_method_gives_what_it_gave():
    class Taps(nn.Sequential):
        def first(self, x):
            return self[:1](x)

        def each(self, x):
            return [x := layer(x) for layer in self]

        def without_norm(self, x):
            return self[2](self[0](x))

    model, x = Taps(*pair(), nn.ReLU()), image()
    folded = folded_like(model)
    assert statuses(folded) == {"1": "folded"}
    for name in ("first", "each", "without_norm"):
        assert_close(getattr(folded, name)(x), getattr(model, name)(x))


def test_a_class_that_the_model_asks_for_is_kept():
    class Asks(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x * 2) if isinstance(layer, nn.BatchNorm2d) else layer(x)
            return x

    [entry] = nt.report(folded_like(Asks(*pair())))
    assert entry.detail.endswith("not folded, since the model's code tests for its class")


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.bn = nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6)

    def forward(self, x):
        x = self.linear(x)
        return self.bn(x.flatten(0, 1)).reshape_as(x)


class Transposing(Flattening):
    def forward(self, x):
        return self.bn(self.linear(x).transpose(1, 2))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (Flattening, (3, 4, 5)),
        (Transposing, (3, 4, 5)),
        (lambda: nn.Sequential(pair()[:1], nn.Sequential(pair()[1], nn.PReLU())), ()),
        (lambda: nn.Sequential(pair()[0], FrozenBatchNorm2d(4)), ()),
    ],
)
def test_a_pair_folds_through_views_and_modules(build, shape):
    x = image(*shape)
    [entry] = nt.report(folded_like(build(), x), x)
    assert entry.status == "folded"


def test_a_frozen_norm_with_its_eps_in_the_code():
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    model = nn.Sequential(pair()[0], DetrFrozenBatchNorm2d(4))
    folded = folded_like(model)
    assert statuses(folded) == {"1": "folded"}
    folded.load_state_dict(pair().state_dict())
    assert vars(nt.revert(folded)[1]).keys() == vars(model[1]).keys()


@pytest.mark.parametrize("inference", [torch.no_grad, torch.inference_mode])
def test_later_changes_to_the_tensors_take_effect(inference):
    changes = (
        lambda model: model[0].weight.mul_(2),
        lambda model: model[1].running_mean.add_(1),
        lambda model: setattr(model[1], "eps", 0.5),
        lambda model: setattr(model[0], "stride", (2, 2)),
        lambda model: setattr(model[0].bias, "data", model[0].bias + 1),
        lambda model: model.load_state_dict(other.state_dict()),
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[0].weight.data[-1, -1].mul_(2),
        lambda model: model[0].weight.detach().numpy()[-1].fill(3),
        *(
            lambda model, name=name: getattr(model[1], name).data[-1].add_(1)
            for name in ("weight", "bias", "running_mean", "running_var")
        ),
    )
    model, other, x = pair(), randomized(pair()), image()
    folded = folded_like(model)
    for change in changes:
        with torch.no_grad():
            change(model), change(folded)
        with inference():
            found = folded(x)
        assert_close(found, model(x))


def test_gradients_flow_and_the_export_uses_the_folded_weights():
    model = pair()
    folded, x = folded_like(model), image()
    assert_close(step(folded, x), step(model, x))
    nodes = torch.export.export(folded, (x,)).graph.nodes
    assert "conv2d" in str(list(nodes)[-1].args[0][0].target)


@torch.no_grad()
def test_a_plain_call_fuses_what_follows_and_folds_no_weights(engine_only):
    folded = folded_like(Paired())
    with operators() as counts:
        folded(image())
    assert not {"batch_norm", "rsqrt", "mul", "add", "relu"}.intersection(counts)


def test_weights_that_would_overflow_are_not_folded():
    model, x = pair().half().eval(), image().half() / 1000
    model[0].weight.data *= 1000
    model[1].running_var.fill_(1e-6)
    with torch.no_grad():
        folded = nt.fold(copy.deepcopy(model))
        for form in (folded, torch.export.export(folded, (x,)).module()):
            assert_close(form(x), model(x), rtol=1e-2, atol=1)


def test_a_library_saves_and_loads_a_folded_model(tmp_path):
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(num_channels=4, embedding_size=4, hidden_sizes=[8], depths=[1])
    model, x = randomized(ResNetModel(config)).eval(), image()
    expected = model(x)[0]
    nt.fold(model).save_pretrained(tmp_path)
    assert_close(ResNetModel.from_pretrained(tmp_path).double()(x)[0], expected)


def test_revert_gives_the_batch_norms_back():
    model = nt.revert(nt.fold(pair().eval()))
    assert type(model[1]) is nn.BatchNorm2d
    assert b"normkit" not in pickle.dumps(model)


@pytest.mark.parametrize("index", [0, 1])
def test_hooks_see_what_they_saw(index):
    model, seen = pair(), []
    model[index].register_forward_hook(lambda _, x, y: seen.append((x, y)))
    folded_like(model)
    assert_close(seen[::2], seen[1::2])


def test_the_folded_form_elsewhere_fuses_its_activation(engine_only):
    folded = folded_like(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU6()))
    with operators() as counts:
        folded(image())
    assert not {"hardtanh", "batch_norm"}.intersection(counts)


def test_a_norm_without_running_statistics_stays():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False))
    assert statuses(folded_like(model)) == {"1": "replaced"}


def test_after_convert_twice_and_copied():
    original, x = randomized(Paired()).eval(), image()
    folded = nt.fold(nt.fold(nt.convert(copy.deepcopy(original))))
    assert set(statuses(folded).values()) == {"folded"}
    assert_close(copy.deepcopy(folded)(x), original(x))


def test_training_mode_is_refused():
    model = pair()
    with pytest.raises(ValueError, match=r"found one in training mode: call model\.eval\(\)"):
        nt.fold(model)
    model.eval()[1].train()
    with pytest.raises(ValueError, match="its layer 1 in training mode"):
        nt.fold(model)
    assert type(model[1]) is nn.BatchNorm2d
    with pytest.raises(RuntimeError, match="for inference only"):
        nt.fold(model.eval()).train()(image().float())


class Broadcasting(nn.Module):
    """A BatchNorm for one rank of input, which the shape decides."""

    def __init__(self, *shape):
        super().__init__()
        self.shape = shape
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(4) + 0.5)

    def forward(self, x):
        scale = self.weight / (self.running_var + 0.1).sqrt()
        return x * scale.view(self.shape) + (self.bias - self.running_mean * scale).view(self.shape)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 1, 1)], ids=str)
def test_a_written_batch_norm_folds_only_for_inputs_on_which_it_is_one(shape):
    inputs = [image(*[4] * rank) for rank in range(len(shape), 5)]
    folded = folded_like(nn.Sequential(nn.Linear(4, 4), Broadcasting(*shape)), *inputs)
    assert type(folded[1]).__name__ == "FoldedBatchNorm"
    assert vars(nt.revert(folded)[1]).keys() == vars(Broadcasting(*shape)).keys()


def test_a_script_refuses_a_rank_on_which_it_is_none():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    original, x = nn.Sequential(Broadcasting(4)).eval(), torch.randn(4, 4, 4)
    script = torch.jit.script(nt.fold(copy.deepcopy(original)))
    assert_close(script(x[0]), original(x[0]))
    with pytest.raises(torch.jit.Error, match="no BatchNorm for an input of that rank"):
        script(x)


def test_written_statistics_keep_their_gradients():
    model = nn.Sequential(nn.Linear(4, 4), Broadcasting(4))
    model[1].running_mean = nn.Parameter(model[1].running_mean)
    folded_like(model, image(3, 4))


@pytest.mark.parametrize("context", [torch.no_grad, BaseTorchFunctionMode])
def test_a_written_batch_norm_keeps_its_type_under_autocast(context):
    original, x = nn.Sequential(nn.Conv2d(4, 4, 1), FrozenBatchNorm2d(4)).eval(), image().float()
    folded = nt.fold(copy.deepcopy(original))
    with torch.autocast("cpu"), context():
        assert_close(folded(x), original(x))


def test_a_tool_may_trace_both_modes():
    from torchvision.models.feature_extraction import create_feature_extractor

    original = randomized(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())).eval()
    extractor, x = create_feature_extractor(nt.fold(copy.deepcopy(original)), ["2"]), image()
    assert_close(extractor(x)["2"], original(x))
    with pytest.raises(RuntimeError, match="inference only"):
        extractor.train()(x)
