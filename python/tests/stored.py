"""The models in `data/format1.pt`, which names these classes.

Running this file with the release that defines a format stores that format's fixtures.
"""

import sys

import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import normkit.torch as nt
from comparing import randomized

IMAGE, ROWS, LINES, VOLUME = (2, 4, 3, 3), (5, 4), (2, 4, 4), (2, 4, 2, 2, 2)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)) + x)


def network():
    first = nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 4, 1), BatchNormAct2d(4)
    return nn.Sequential(*first, Residual(), nn.GroupNorm(2, 4), nn.LayerNorm(3), nn.RMSNorm(3))


def dense():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())


class Pairs(nn.Module):
    """Only the last two norms went into the layers before them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3))
        self.dropping = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
        self.last, self.last_norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        x = self.norms[0](self.layers[0](self.dropping(x)).transpose(1, 2))
        x = self.layers[1](x)
        if not self.training:
            x = self.norms[1](x)
        x = self.last(self.norms[-1](self.layers[-1](x.flatten(0, 1))))
        if self.last_norm is not None:
            x = self.last_norm(x)
        return x


class Early(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(4, 4) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3))

    def forward(self, x):
        y = self.first(x)
        side = self.second(x)
        y = self.norms[0](y)
        side = self.norms[1](side)
        y = self.third(y)
        side = side + x
        return self.norms[2](y) * side


class Inheriting(Early):
    """Only the first norm went into its layer."""

    def forward(self, x):
        return super().forward(x) * 2


class Comparing(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Residual()

    def forward(self, x):
        return self.block(x) if type(self.block) is Residual else x


def partly_frozen():
    return nn.Sequential(nn.Conv2d(4, 4, 1), FrozenBatchNorm2d(4), Residual())


def own_layers():
    norms = nt.BatchNorm1d(4, activation="relu"), nt.LayerNorm(4), nt.DataNorm(4, slot_dim=2)
    return nn.Sequential(*norms, nt.BatchNormReLU(4), nt.SyncBatchNorm(4))


def traced(model):
    return torch.fx.symbolic_trace(model.eval())


def kept(model):
    return model


def synchronised(model):
    return nt.convert(model, sync=True)


def folded(model):
    return nt.fold(model.eval())


def alone(kind, *sizes, **options):
    return lambda: nn.Sequential(kind(*sizes, **options), nn.Tanh())


TRACKED = {"affine": True, "track_running_stats": True}
NORMS = {
    "BatchNorm1d": ((4,), {}, ROWS),
    "BatchNorm2d": ((4,), {"momentum": None}, IMAGE),
    "BatchNorm3d": ((4,), {}, VOLUME),
    "SyncBatchNorm": ((4,), {}, IMAGE),
    "InstanceNorm1d": ((4,), {}, LINES),
    "InstanceNorm2d": ((4,), TRACKED, IMAGE),
    "InstanceNorm3d": ((4,), {"affine": True}, VOLUME),
    "GroupNorm": ((2, 4), {}, IMAGE),
    "LayerNorm": ((4,), {}, ROWS),
    "RMSNorm": ((4,), {}, ROWS),
}

# How to build each model, what is then done to it, and the shape of its input.
MODELS = {
    "converted": (network, nt.convert, IMAGE),
    "synchronised": (network, synchronised, IMAGE),
    "folded": (network, folded, IMAGE),
    "folded rows": (dense, folded, ROWS),
    "folded lines": (dense, folded, LINES),
    "folded pairs": (Pairs, folded, LINES),
    "folded past a shortcut": (Inheriting, folded, ROWS),
    "folded beside a frozen norm": (partly_frozen, folded, IMAGE),
    "compared": (Comparing, nt.convert, IMAGE),
    "traced": (own_layers, traced, ROWS),
    "PReLU": (lambda: nt.BatchNorm2d(4, activation=nn.PReLU(4)), kept, IMAGE),
    "DataNorm": (alone(nt.DataNorm, 4, slot_dim=2, affine=True), kept, ROWS),
    "SparseBatchNorm": (alone(nt.SparseBatchNorm, 4, leakiness=0.5), kept, ROWS),
    "BatchNormReLU": (alone(nt.BatchNormReLU, 4), kept, ROWS),
    "BatchNormLeakyReLU": (alone(nt.BatchNormLeakyReLU, 4), kept, ROWS),
}
for name, (sizes, options, shape) in NORMS.items():
    MODELS[name] = (alone(getattr(nt, name), *sizes, activation="silu", **options), kept, shape)
    MODELS[f"converted {name}"] = (alone(getattr(nn, name), *sizes, **options), nt.convert, shape)


def outputs(model, x, change):
    """In evaluation, in training where the model allows it, and in evaluation after that."""
    modes = [False] if change in (folded, traced) else [False, True, False]
    return [model.train(mode)(x).detach() for mode in modes]


if __name__ == "__main__":
    import copy

    import stored

    torch.manual_seed(0)
    fixtures = {}
    for name, (build, change, shape) in stored.MODELS.items():
        model = build().double() if name in ("DataNorm", "traced") else randomized(build())
        model, x = change(model), torch.randn(shape, dtype=torch.float64)
        results = stored.outputs(copy.deepcopy(model), x, change)
        fixtures[name] = {"model": model, "state": model.state_dict(), "x": x, "outputs": results}
    torch.save(fixtures, sys.argv[1])
