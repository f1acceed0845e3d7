"""Runs the 53 BatchNorm layers of a pretrained ResNet-50 through normkit, on their real inputs.

Each layer is fused with the residual and ReLU that follow it, checked against f64, and timed beside
PyTorch eager. Needs timm and matplotlib, and downloads the model's weights (100 MB).
"""

import argparse
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from timeit import timeit

import timm
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor, nn

from normkit.torch.functional import batch_norm

BOUND = 1e-5


@dataclass
class Layer:
    norm: nn.BatchNorm2d
    x: Tensor
    residual: Tensor | None
    relu: bool

    def state(self, training: bool) -> tuple:
        norm = self.norm
        running = norm.running_mean, norm.running_var
        # Copies keep the pretrained statistics as they are.
        running = [values.clone() for values in running] if training else running
        return *running, norm.weight, norm.bias, training, 0.1, norm.eps


def with_normkit(layer: Layer, training: bool) -> Tensor:
    activation = "relu" if layer.relu else None
    return batch_norm(
        layer.x, *layer.state(training), activation=activation, residual=layer.residual
    )


def with_pytorch(layer: Layer, training: bool) -> Tensor:
    y = nn.functional.batch_norm(layer.x, *layer.state(training))
    if layer.residual is not None:
        y += layer.residual
    return y.relu_() if layer.relu else y


def capture(model: nn.Module, images: Tensor) -> dict[str, Layer]:
    """Every BatchNorm layer, with the tensors that it meets on `images`."""
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
    with torch.no_grad():
        model(images)

    layers = {}
    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            residual = None
            if name.endswith(".bn3"):
                block = name.removesuffix(".bn3")
                projection = seen.get(f"{block}.downsample")
                residual = projection[1] if projection else seen[block][0]
                residual = residual.detach().requires_grad_()
            x = seen[name][0].detach().requires_grad_()
            layers[name] = Layer(norm, x, residual, relu="downsample" not in name)
    return layers


def run(implementation: Callable, layer: Layer, dy: Tensor | None) -> list[Tensor]:
    """The output and, in training, which `dy` asks for, all gradients."""
    with torch.set_grad_enabled(dy is not None):
        y = implementation(layer, dy is not None)
    if dy is None:
        return [y]
    leaves = [layer.x, layer.norm.weight, layer.norm.bias, layer.residual]
    return [y, *torch.autograd.grad(y, [leaf for leaf in leaves if leaf is not None], dy)]


@torch.no_grad()
def worst_error(layer: Layer, dy: Tensor | None, results: list[Tensor]) -> float:
    """The largest error against f64, relative to the terms that each value is made of."""
    norm, x, axes = layer.norm, layer.x.double(), (0, 2, 3)
    vectors = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
    gamma, beta, mean, variance = (vector.double().view(-1, 1, 1) for vector in vectors)
    if dy is not None:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    r = (variance + norm.eps).rsqrt()
    xh = (x - mean) * r
    residual = x.new_zeros(()) if layer.residual is None else layer.residual.double()
    z = gamma * xh + beta + residual
    size = (gamma * xh).abs().maximum(beta.abs()).maximum(residual.abs()).clamp(min=1)
    expected = [(z.relu() if layer.relu else z, size)]

    if dy is not None:
        # At the kink either slope is right, but it must be the one that the forward pass took.
        g = dy.double() * (results[0] > 0 if layer.relu else 1)
        terms = [g, g * xh]
        (g_mean, gx_mean) = (term.mean(axes, keepdim=True) for term in terms)
        (g_size, gx_size) = (term.abs().mean(axes, keepdim=True) for term in terms)
        dx = r * gamma * (g - g_mean - xh * gx_mean)
        expected.append((dx, r * gamma.abs() * (g.abs() + g_size + xh.abs() * gx_size)))
        # An xh near 0 is only as exact as the mean: see the bounds in docs/accuracy.md.
        dweight_size = (g * xh).abs().sum(axes).maximum(g.abs().amax(axes))
        expected += [((g * xh).sum(axes), dweight_size), (g.sum(axes), g.abs().sum(axes))]
        expected += [] if layer.residual is None else [(g, g.abs())]

    underflow = torch.finfo(torch.float32).tiny / BOUND
    errors = [
        ((found - exact).abs() / size.clamp(min=underflow)).max()
        for found, (exact, size) in zip(results, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def milliseconds(layer: Layer, dy: Tensor | None, turns: int) -> list[float]:
    """normkit's median time and PyTorch's. The first turn only warms up."""
    times = [
        [timeit(lambda f=f: run(f, layer, dy), number=1) for f in (with_normkit, with_pytorch)]
        for _ in range(1 + turns)
    ]
    return [1e3 * median(column) for column in zip(*times[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="the images' height and width")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--turns", type=int, default=5, help="of each timing")
    options = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    random_crop = timm.data.create_transform(options.size, is_training=True)
    images = torch.stack([random_crop(photograph) for _ in range(options.batch)])
    if options.channels_last:
        model, images = (value.to(memory_format=torch.channels_last) for value in (model, images))

    print(f"{'':43}{'training step':^30}{'evaluation':^30}")
    print(f"{'layer':22}{'shape':21}" + f"{'error':>10}{'normkit':>10}{'PyTorch':>10}" * 2)
    figures = []
    for name, layer in capture(model, images).items():
        modes = [torch.randn_like(layer.x), None]
        errors = [worst_error(layer, dy, run(with_normkit, layer, dy)) for dy in modes]
        times = [milliseconds(layer, dy, options.turns) for dy in modes]
        figures.append([[error, *pair] for error, pair in zip(errors, times, strict=True)])
        cells = "".join("{:10.1e}{:10.3f}{:10.3f}".format(*mode) for mode in figures[-1])
        print(f"{name:22}{list(layer.x.shape)!s:21}{cells}")

    errors, ours, theirs = torch.tensor(figures).unbind(2)
    for mode, a, b in zip(["Training step", "Evaluation"], ours.sum(0), theirs.sum(0), strict=True):
        print(f"{mode}: normkit {a:.1f} ms, PyTorch {b:.1f} ms ({b / a:.1f}x)")
    if not errors.max() <= BOUND:
        sys.exit(f"The worst error, {errors.max():.1e}, is beyond the bound of {BOUND:.0e}")
    print(
        f"All {len(figures)} layers agree with f64: worst error {errors.max():.1e} of {BOUND:.0e}"
    )


if __name__ == "__main__":
    main()
