"""The entry for converted models gives what PyTorch would, or nothing."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from comparing import randomized
from normkit.torch._activation import Resolved, resolve
from normkit.torch._entry import LAYERS as READERS
from normkit.torch._entry import run_described, run_frozen, run_function

SILU = Resolved(*resolve("silu"))
LAYERS = [
    nn.BatchNorm2d(4),
    nn.BatchNorm2d(4, momentum=None),
    nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    nn.SyncBatchNorm(4),
    nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    nn.GroupNorm(2, 4),
    nn.LayerNorm([4, 4]),
    nn.RMSNorm(4),
]
INPUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "cropped channels last": lambda x: x.contiguous(memory_format=torch.channels_last)[::2],
    "transposed": lambda x: x.mT,
    "heads": lambda x: x.transpose(1, 2),
    "expanded": lambda x: x[:, :1].expand(x.shape),
    "one value": lambda x: x[:1, :, :1, :1],
    "empty": lambda x: x[:0],
    "lower rank": lambda x: x[0],
    "fewer channels": lambda x: x[:, :3],
    "narrower": lambda x: x.float(),
    "integers": lambda x: x.long(),
    "sparse": lambda x: x.to_sparse(),
    "a list": lambda x: x.tolist(),
}


@pytest.mark.parametrize("mode", ["training", "evaluation", "inference"])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
@pytest.mark.filterwarnings("ignore")
def test_a_layer_gives_pytorchs_result_or_none(layer, mode):
    for name, arrange in INPUTS.items():
        ours = randomized(copy.deepcopy(layer)).train(mode == "training")
        theirs, x = copy.deepcopy(ours), arrange(torch.randn(4, 4, 4, 4).double())
        with torch.set_grad_enabled(mode != "inference"):
            found = READERS[type(ours)](ours, x, SILU)
        assert found is not None or name not in ("contiguous", "heads")
        if found is not None:
            expected = F.silu(theirs(x))
            assert_close(found, expected, check_stride=name != "one value", msg=name)
        assert_close(ours.state_dict(), theirs.state_dict(), msg=name)


def test_functions():
    x, weight, running = torch.randn(3, 4, 5), torch.randn(4), torch.rand(2, 4)
    for function, args, kwargs in [
        (F.batch_norm, (*running, weight), {}),
        (F.batch_norm, (None, None), {"training": True, "bias": weight}),
        (F.instance_norm, (), {"weight": weight}),
        (F.group_norm, (2, weight), {"eps": 0.1}),
        (F.layer_norm, ([5],), {}),
        (F.rms_norm, ((4, 5),), {}),
    ]:
        found = run_function((function, args, kwargs), x, SILU, x)
        assert_close(found, F.silu(function(x, *args, **kwargs) + x))
        assert run_function((function, args, {"other": 1}), x) is None


def test_hand_written_norms():
    x, scale, (weight, bias) = torch.randn(3, 4, 5), torch.randn(3, 1, 5), torch.randn(2, 5)
    options = {"scale": scale, "branch": x.sin().bfloat16()}
    total = x + options["branch"]
    expected = (F.rms_norm(total, [5], weight + 1, 0.1) + bias) * (1 + scale)
    found = run_described(("rms", weight, bias, 0.1, 5, None, 1.0, False), x, **options)
    assert_close(found, (expected, total))
    assert run_described(("layer", None, None, 0.1, 5), x.bfloat16(), scale=scale) is None


def test_what_pytorch_does_not_save_may_change():
    leaf, (mean, variance) = torch.randn(3, 4, 5, requires_grad=True), torch.rand(2, 4)
    x, residual = leaf * 1, leaf * 2
    found = run_frozen(x, mean, variance, None, None, 0.1, SILU, residual)
    expected = F.silu((x - mean[:, None]) * (variance[:, None] + 0.1).rsqrt() + residual)
    x.zero_(), residual.zero_()
    assert_close(
        *(torch.autograd.grad(y.sum(), leaf, retain_graph=True) for y in (found, expected))
    )


def test_overwriting():
    layer, x = nn.GroupNorm(2, 4), torch.randn(3, 4, 5)
    expected = layer(x)
    assert READERS[nn.GroupNorm](layer, x, overwrite=True).data_ptr() != x.data_ptr()
    with torch.no_grad():
        assert READERS[nn.GroupNorm](layer, x, overwrite=True).data_ptr() == x.data_ptr()
    assert_close(x, expected)
