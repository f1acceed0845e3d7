"""Random models, written out as source, that use norms in every way that `convert` follows."""

import importlib.util
import random
import sys

HEADER = """
import torch
import torch.nn.functional as F
from torch import nn


class RMS(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4))

    def forward(self, x):
        return (1 + self.weight) * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(4) + 0.5)
        self.eps = 0.1

    def forward(self, x):
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return x * scale[:, None, None] + (self.bias - self.running_mean * scale)[:, None, None]


class Wrapped(nn.Module):
    def forward(self, x):
        return F.silu(x)


class Changing(nn.Module):
    def forward(self, x, mask):
        return x.mul_(0.5)


def modulate(x, shift, scale):
    return x * (1 + scale) + shift


class Layers(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.conv, self.other_conv = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, bias=False)
        self.bn, self.other_bn = nn.BatchNorm2d(4, 0.1), nn.BatchNorm2d(4, 0.1, momentum=0.5)
        self.group, self.layer = nn.GroupNorm(2, 4, 0.1), nn.LayerNorm(4, 0.1)
        self.rms, self.frozen = RMS(), Frozen()
        self.relu, self.gelu, self.wrapped = nn.ReLU(inplace=True), nn.GELU(), Wrapped()
        self.identity, self.drop, self.changing = nn.Identity(), nn.Dropout(0.3), Changing()
        self.pair = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, 0.1))
        self.tail = nn.Sequential(nn.BatchNorm2d(4, 0.1), nn.Identity(), nn.Tanh())
        self.several = nn.ModuleList([nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, 0.1), nn.SiLU()])
        self.scale, self.shift = (nn.Parameter(torch.randn(3, 1, 1, 4) / 2) for _ in range(2))
        self.inner, self.absent, self.flag = inner or nn.Identity(), None, True
"""

LAYERS = ("conv", "other_conv", "pair", "tail", "inner", "identity", "drop")
NORMS = ("bn", "other_bn", "group", "layer", "rms", "frozen", "pair", "inner")
FOLLOWERS = (
    *("self.relu({})", "self.gelu({})", "self.wrapped({})", "F.leaky_relu({}, 0.2)", "{}.tanh()"),
    *("{} + $", "$ + {}", "torch.add({}, $)", "{} + self.other_conv($)", "{} + self.shift"),
    *("{} * (1 + self.scale) + self.shift", "modulate({}, self.shift, self.scale)"),
    *("{}.transpose(2, 3).sigmoid().transpose(2, 3)", "{}.type_as($)", "{}.contiguous()"),
    *("$ + self.scale * {}", "{} * 2", "self.identity({})", "F.layer_norm({}, (4,), eps=0.1)"),
    *("self.scale * {} + self.changing($, None)", "{}.add(self.relu($))", "{}.add(self.bn($))"),
    *("{} * (1 + self.scale) + $", "{}.add($).relu()", "self.layer({} + $)"),
)
CHANGES = ("{} += $", "{} += self.pair($)", "self.relu({})", "{}.relu_()", "{}.add_($)")
TESTS = ("self.training", "self.flag", "self.absent is not None", "self.bn.training")


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def filled(self, pattern, value):
        text = pattern.format(f"({value})" if " " in value else value)
        return text.replace("$", self.random.choice(self.names))

    def expression(self, value):
        for _ in range(self.random.choice((0, 1, 1, 1, 2, 3))):
            layers = self.random.choice((LAYERS, NORMS, NORMS, None, None, None))
            pattern = f"self.{self.random.choice(layers)}({{}})" if layers else None
            value = self.filled(pattern or self.random.choice(FOLLOWERS), value)
        return value

    def block(self, count, last, depth):
        lines = []
        for _ in range(count):
            roll = self.random.random()
            source = last if self.random.random() < 0.75 else self.random.choice("xab")
            if roll < 0.1 and depth < 2:
                lines += [f"if {self.random.choice(TESTS)}:", *self.block(2, last, depth + 1)]
                lines += ["else:", *self.block(1, last, depth + 1)] * (roll < 0.05)
            elif roll < 0.14 and depth < 2:
                lines += ["for layer in self.several:", f"    {last} = layer({last})"]
            elif roll < 0.16 and depth < 2:
                lines += ["for _ in range(2):", *self.block(2, last, depth + 1)]
            elif roll < 0.28:
                lines.append(self.filled(self.random.choice(CHANGES), source))
            else:
                last = source if self.random.random() < 0.6 else self.random.choice("xab")
                lines.append(f"{last} = {self.expression(source)}")
        if depth == 0:
            lines.append(f"return {self.expression(last)}")
        return [f"    {line}" for line in lines]

    def source(self):
        lines = [HEADER]
        for name, count in (("Inner", 2), ("Outer", 7)):
            start = self.random.choice(("a = b = x", "a, b = x * 2, x + 1"))
            self.names = "x"
            first = f"x = {self.expression('x')}"
            self.names = "xab"
            body = [f"    {first}", f"    {start}", *self.block(count, "x", 0)]
            lines += [f"class {name}(Layers):", "    def forward(self, x):"]
            lines += [f"    {line}" for line in body]
        return "\n".join(lines) + "\n"


def load(source, path):
    """Imports `source` from a file, under the name of that file."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def generate(seed, folder):
    module = load(Writer(seed).source(), folder / f"generated_{seed}.py")
    return module.Outer(module.Inner()).double()
