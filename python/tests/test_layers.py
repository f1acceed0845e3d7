"""The drop-ins for `torch.nn`, beside the layers that they replace."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import fusion, parametrize, prune
from torch.testing import assert_close

import normkit.torch as nt
import normkit.torch.functional as NF
from reference import channels_last

TRACKED = {"affine": True, "track_running_stats": True}
LAYERS = [
    ("BatchNorm1d", (4,), {}, (6, 4)),
    ("BatchNorm1d", (4,), {"momentum": None, "affine": False}, (3, 4, 5)),
    ("BatchNorm2d", (4, 1e-3, 0.3), {}, (3, 4, 5, 2)),
    ("BatchNorm3d", (4,), {"track_running_stats": False}, (2, 4, 3, 2, 3)),
    ("InstanceNorm1d", (4,), {}, (2, 4, 9)),
    ("InstanceNorm2d", (4,), TRACKED, (3, 4, 5, 2)),
    ("InstanceNorm3d", (4,), TRACKED, (4, 4, 3, 2)),
    ("GroupNorm", (2, 4), {}, (3, 4, 5)),
    ("LayerNorm", ([5, 2],), {}, (3, 4, 5, 2)),
    ("LayerNorm", (4,), {"bias": False}, (3, 4)),
    ("LayerNorm", (4,), {}, (3, 4, 4)),
    ("RMSNorm", (5,), {}, (3, 4, 5)),
]
each_layer = pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS)


def build(namespace, name, args, options, **more):
    torch.manual_seed(1)
    layer = getattr(namespace, name)(*args, **options, dtype=torch.float64, **more)
    for key, parameter in layer.named_parameters():
        if "." not in key:
            nn.init.normal_(parameter)
    return layer


@each_layer
def test_steps_match_torch_nn(name, args, options, shape, route):
    ours = build(nt, name, args, options, activation=nn.ReLU(inplace=True))
    theirs = build(nn, name, args, options)
    assert isinstance(ours, type(theirs))
    for training in (True, True, False):
        x, residual, dy = torch.randn(3, *shape, dtype=torch.float64)
        x, residual = x.requires_grad_(), residual.requires_grad_()
        y = ours.train(training)(x, residual=residual)
        expected = (theirs.train(training)(x) + residual).relu()
        assert_close(y, expected)
        assert_close(
            torch.autograd.grad(y, [x, residual, *ours.parameters()], dy),
            torch.autograd.grad(expected, [x, residual, *theirs.parameters()], dy),
        )
        assert_close(ours.state_dict(), theirs.state_dict())


@each_layer
@pytest.mark.parametrize("slopes", [1, 4])
def test_prelu_is_trained_along_axis_1(name, args, options, shape, slopes, route):
    prelu = nn.PReLU(slopes, dtype=torch.float64)
    nn.init.normal_(prelu.weight)
    ours, theirs = build(nt, name, args, options, activation=prelu), build(nn, name, args, options)
    assert "activation.weight" in dict(ours.named_parameters())
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    x = x[None] if name == "InstanceNorm3d" else x
    y, expected, dy = ours(x), prelu(theirs(x)), torch.randn_like(x)
    assert_close(y, expected)
    sources = [x, prelu.weight]
    assert_close(torch.autograd.grad(y, sources, dy), torch.autograd.grad(expected, sources, dy))


@each_layer
def test_copies_and_pickles_work(name, args, options, shape, engine_only):
    layer, x = build(nt, name, args, options, activation="gelu"), torch.randn(shape).double()
    layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin.eval()(x), layer.eval()(x))
        assert "activation='gelu'" in repr(twin)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_autocast_gives_pytorchs_types(name, args, options, shape, dtype, engine_only):
    x, residual = torch.randn(shape).to(dtype), torch.randn(shape, requires_grad=True)
    theirs = getattr(nn, name)(*args, **options)
    for activation in (nn.SiLU(), nn.PReLU()):
        ours = getattr(nt, name)(*args, **options, activation=activation)
        with torch.autocast("cpu"):
            assert ours(x).dtype == activation(theirs(x)).dtype
            y = ours(x, residual=residual)
            assert y.dtype == activation(theirs(x) + residual).dtype
        y.sum().backward()
        assert all(p.grad.dtype == torch.float32 for p in ours.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients_still_track(mode, engine_only):
    ours, theirs = nt.BatchNorm1d(3), nn.BatchNorm1d(3)
    with mode():
        x = torch.randn(5, 3)
        y = ours(x)
        assert_close(y, theirs(x))
    assert not y.requires_grad
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", sorted({layer[0] for layer in LAYERS}))
def test_constructors_have_the_arguments_and_defaults_of_torch_nn(name):
    def positional(layer):
        parameters = inspect.signature(layer).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(nt, name)) == positional(getattr(nn, name))


def test_checkpoints_from_before_the_batch_counter_load():
    layer = nt.BatchNorm2d(2)
    old = {key: torch.rand(2) for key in ("weight", "bias", "running_mean", "running_var")}
    layer.load_state_dict(old)
    assert torch.equal(layer.running_var, old["running_var"])


@pytest.mark.parametrize(
    ("spelling", "module"),
    [
        ("leaky_relu", nn.LeakyReLU()),
        ("ReLU6", nn.ReLU6()),
        ("elu", nn.ELU()),
        (torch.relu, nn.ReLU()),
        (nn.functional.silu, nn.SiLU()),
        (nn.Hardtanh(0, 1.5), nn.Hardtanh(0, 1.5)),
        (nn.Identity(), nn.Identity()),
    ],
    ids=str,
)
def test_ways_to_write_an_activation(spelling, module, route):
    x = torch.randn(4, 30)
    assert_close(NF.layer_norm(x, 30, activation=spelling), module(NF.layer_norm(x, 30)))


def test_activation_can_be_replaced():
    layer, x = nt.GroupNorm(1, 4, activation=nn.PReLU()), torch.randn(2, 4)
    layer.activation = "tanh"
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert_close(layer(x), nn.GroupNorm(1, 4)(x).tanh())


def test_pruned_and_parametrised_weights_are_used():
    x, layer = torch.randn(5, 4), nt.BatchNorm1d(4)
    plain = layer(x)
    prune.custom_from_mask(layer, "weight", torch.tensor([1.0, 0, 1, 0]))
    parametrize.register_parametrization(layer, "bias", nn.Sigmoid())
    assert_close(layer(x), plain * torch.tensor([1, 0, 1, 0]) + 0.5)


def test_padded_and_packed_batches_equal_their_samples(route):
    layer = nt.InstanceNorm1d(4, affine=True, activation="relu")
    x, lengths = channels_last(torch.randn(2, 4, 7)), torch.tensor([7, 3])
    mask = torch.arange(7) < lengths[:, None]
    alone = torch.cat([layer(x[0]).T, layer(x[1, :, :3]).T])
    assert_close(layer(x, mask=mask[:, None]).mT[mask], alone)
    assert_close(layer(x.mT[mask], offsets=[0, 7, 7, 10]), alone)


def test_masked_running_statistics_count_only_live_positions(route):
    ours, theirs = nt.BatchNorm1d(3), nn.BatchNorm1d(3)
    x, mask = torch.randn(4, 3, 6), torch.rand(4, 1, 6) < 0.6
    ours(x, mask=mask)
    theirs(x.mT[mask[:, 0]])
    assert_close(ours.state_dict(), theirs.state_dict())


def test_an_empty_batch_changes_nothing(route):
    layer, x = nt.BatchNorm2d(3, activation="relu"), torch.empty(0, 3, 2, 2, requires_grad=True)
    layer(x).sum().backward()
    assert not layer(torch.ones(2, 3, 2, 2), mask=torch.tensor(False)).any()
    assert x.grad.shape == x.shape
    assert not layer.weight.grad.any()
    assert not layer.bias.grad.any()
    assert_close(layer.state_dict(), nn.BatchNorm2d(3).state_dict())


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_empty_inputs_give_empty_outputs(shape, route):
    for layer in (nt.GroupNorm(2, 4), nt.InstanceNorm1d(4, **TRACKED), nt.LayerNorm(shape[2])):
        y = layer(torch.empty(shape))
        y.sum().backward()
        assert y.shape == shape
        assert not layer.weight.grad.any()


class TestCodeThatLooksForNorms:
    @pytest.mark.parametrize("activation", ["relu", None])
    @pytest.mark.parametrize("layer", [nt.BatchNorm2d, nt.SyncBatchNorm])
    def test_sync_conversion_names_the_converter_that_keeps_fusions(self, layer, activation):
        model = nn.Sequential(layer(3, activation=activation))
        with pytest.raises(RuntimeError, match=r"normkit\.torch\.convert"):
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        assert type(model[0]) is layer

    def test_fusion_refuses_to_drop_an_activation(self):
        norm = nt.BatchNorm2d(3, activation=nn.ReLU()).eval()
        with pytest.raises(RuntimeError, match="would drop the activation"):
            fusion.fuse_conv_bn_eval(nn.Conv2d(3, 3, 1).eval(), norm)

    def test_update_bn_averages_the_batches(self):
        ours, theirs, batches = nt.BatchNorm1d(3), nn.BatchNorm1d(3), list(torch.randn(4, 5, 3))
        for layer in (ours, theirs):
            torch.optim.swa_utils.update_bn(batches, layer)
        assert_close(ours.state_dict(), theirs.state_dict())

    @pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
    def test_the_transformer_fast_path_keeps_an_activation(self):
        block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        block.norm1 = nt.LayerNorm(8, activation="relu")
        encoder, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 5, 8)
        padding = torch.arange(5) >= torch.tensor([[5], [3]])
        slow = encoder(x), encoder(x, src_key_padding_mask=padding)[~padding]
        with torch.no_grad():
            fast = encoder(x), encoder(x, src_key_padding_mask=padding)[~padding]
        assert_close(fast, slow)
