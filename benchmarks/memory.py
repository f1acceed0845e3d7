"""Peak memory and speed of a training step with `save_memory`, beside the other ways to save it.

    python -m benchmarks.memory [--networks resnet50 ...] [--ways eager save_memory ...] [--depth]

The peak is the growth of the process's resident set during one step, so it counts the gradients,
the libraries' workspaces and the engine's records, and not the weights. It needs Linux and glibc.
"""

import argparse
import copy
import ctypes
import multiprocessing
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import truediv
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit.torch as nt
from normkit.torch._convert.reporting.turns import stopwatch, take_turns

from .networks import NETWORKS, Network

SIX = {
    **{
        name: NETWORKS[f"torchvision {name}"]
        for name in ("resnet50", "mobilenet_v2", "efficientnet_b0", "densenet121")
    },
    "vae": NETWORKS["diffusers vae"],
    "unet3d": NETWORKS["unet3d"],
}


def _resnet(depth: int) -> nn.Module:
    from torchvision.models.resnet import Bottleneck, ResNet

    return ResNet(Bottleneck, [depth * blocks for blocks in (3, 4, 6, 3)], width_per_group=16)


DEPTHS = {
    f"narrow resnet50 x{depth}": Network(partial(_resnet, depth), (3, 128, 128), 16)
    for depth in (1, 10)
}
ALL = SIX | DEPTHS

# The repeated blocks, by the name of their class.
_BLOCKS = ("Bottleneck", "InvertedResidual", "MBConv", "_DenseLayer", "ResnetBlock2D")


def _checkpointed(model: nn.Module) -> nn.Module:
    blocks = [module for module in model.modules() if type(module).__name__ in _BLOCKS]
    for block in blocks or [*model.down, *model.up]:

        def forward(*args, original=block.forward, **kwargs):
            # DenseNet goes on appending to the list that it passes.
            args = [list(value) if isinstance(value, list) else value for value in args]
            return checkpoint(original, *args, use_reentrant=False, **kwargs)

        block.forward = forward
    return model


WAYS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "eager": lambda model: model,
    "compile": torch.compile,
    "checkpoint": _checkpointed,
    "convert": nt.convert,
    "save_memory": partial(nt.convert, save_memory=True),
}


def _steps(name: str, ways: list[str]) -> dict[str, Callable[[], None]]:
    network = ALL[name]
    torch.manual_seed(0)
    x = torch.randn(network.batch, *network.sample)
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    original, x = network.build().to(memory_format=layout), x.contiguous(memory_format=layout)

    def step(model: nn.Module) -> None:
        network.run(model, x).square().mean().backward()
        model.zero_grad()

    return {way: partial(step, WAYS[way](copy.deepcopy(original))) for way in ways}


def _resident(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(name: str, way: str) -> float:
    """In MiB. It changes the allocator, so it runs in a process of its own."""
    libc, mmap_threshold = ctypes.CDLL(None), -3
    libc.mallopt(mmap_threshold, 32 << 10)
    step = _steps(name, [way])[way]
    step()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    step()
    return _resident("VmHWM") - before


def speeds(name: str, ways: list[str], rounds: int) -> dict[str, float]:
    """Each way's speed as a multiple of the first's: the median of rounds that take turns."""
    measures = {way: stopwatch(step) for way, step in _steps(name, ways).items()}
    times = take_turns(measures, lambda found: len(found) > rounds)
    first = times[ways[0]][1:]
    return {way: statistics.median(map(truediv, first, times[way][1:])) for way in ways}


def _apart(function: Callable[..., float], *arguments: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=ALL, default=list(SIX))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--depth", action="store_true", help="a ResNet, and ten times its depth")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 measures only memory")
    parser.add_argument("--only-speed", action="store_true")
    options = parser.parse_args()
    ways, shares = options.ways, []
    print("| Model | " + " | ".join(ways) + " |\n|---" + "|---" * len(ways) + "|")
    for name in DEPTHS if options.depth else options.networks:
        cells: dict[str, list[str]] = {way: [] for way in ways}
        if not options.only_speed:
            peaks = [_apart(peak, name, way) for way in ways]
            shares.append([value / peaks[0] for value in peaks])
            for way, value in zip(ways, peaks, strict=True):
                cells[way].append(f"{value:.0f} MiB")
        if options.rounds:
            for way, value in speeds(name, ways, options.rounds).items():
                cells[way].append(f"{value:.2f}x")
        print(f"| {name} | " + " | ".join(map(", ".join, cells.values())) + " |", flush=True)
    if shares:
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*shares, strict=True))
        print("| Share of the first, geometric mean | " + " | ".join(means) + " |")


if __name__ == "__main__":
    main()
