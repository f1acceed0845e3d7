"""Times a training step of synchronised BatchNorm and ReLU on CPU ranks of one thread each.

torchrun --nproc-per-node 2 -m benchmarks.distributed
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional as F

from normkit.torch import SyncBatchNorm
from normkit.torch._convert.reporting.turns import medians, stopwatch

SHAPES = [(16, 64, 112, 112), (16, 256, 56, 56), (16, 512, 28, 28), (16, 256, 14, 14), (64, 128)]
TURNS, TURN_ELEMENTS, EPS, MOMENTUM = 15, 200_000, 1e-5, 0.1


class Operators(torch.autograd.Function):
    """The algorithm of PyTorch's GPU-only SyncBatchNorm, with the same two collectives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, running: list[Tensor]) -> Tensor:
        axes = [0, *range(2, x.dim())]
        # This is faster than `torch.var_mean`, and as accurate.
        mean = x.mean(axes, keepdim=True)
        variance = (x - mean).square_().mean(axes, keepdim=True)
        ours = torch.stack([torch.full_like(mean, x.numel() / x.size(1)), mean, variance])
        parts = [torch.empty_like(ours) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, ours)
        counts, means, variances = torch.stack(parts, 1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        running[0].lerp_(mean.flatten(), MOMENTUM)
        running[1].lerp_((variance * count / (count - 1)).flatten(), MOMENTUM)
        scale = torch.rsqrt(variance + EPS)
        y = F.batch_norm(x, mean.flatten(), variance.flatten(), weight, bias, eps=EPS).relu_()
        ctx.save_for_backward(x, y, weight, mean, scale, count)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, y, weight, mean, scale, count = ctx.saved_tensors
        axes = [0, *range(2, x.dim())]
        gradient, centred = torch.ops.aten.threshold_backward(dy, y, 0), x - mean
        dbias = gradient.sum(axes, keepdim=True)
        dweight = (gradient * centred).sum(axes, keepdim=True) * scale
        sums = torch.stack([dbias, dweight])
        distributed.all_reduce(sums)
        plain, weighted = sums / count
        dx = gradient.sub_(plain).addcmul_(centred, -weighted * scale)
        return dx.mul_(weight.view_as(scale) * scale), dweight.flatten(), dbias.flatten(), None


def time_case(shape: tuple[int, ...], memory_format: torch.memory_format) -> list[float]:
    """The median seconds of normkit's step and of the operators', once they are seen to agree."""
    x, dy = (torch.randn(shape).contiguous(memory_format=memory_format) for _ in range(2))
    layer = SyncBatchNorm(shape[1], activation="relu")
    inputs = (x.requires_grad_(), layer.weight, layer.bias)
    running = [layer.running_mean.clone(), layer.running_var.clone()]

    def step(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    forwards = (functools.partial(layer, x), functools.partial(Operators.apply, *inputs, running))
    for ours, theirs in zip(*map(step, forwards), strict=True):
        # A value at ReLU's kink may take either slope, so this compares the tensors as wholes.
        if not (ours - theirs).square().sum() <= 1e-5 * theirs.square().sum():
            raise SystemExit(f"The results disagree for {shape}")
    calls = 1 + TURN_ELEMENTS // x.numel()
    measures = {
        name: stopwatch(functools.partial(step, forward), calls)
        for name, forward in zip(("normkit", "operators"), forwards, strict=True)
    }
    # A step's collectives keep the ranks together.
    return list(medians(measures, TURNS).values())


def main() -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    lines = ["| Shape a rank | Channels | normkit, ms | Operators, ms | Ratio |", "|---" * 5 + "|"]
    for shape in SHAPES:
        layouts = {"first": torch.contiguous_format, "last": torch.channels_last}
        for name in layouts if len(shape) == 4 else ["first"]:
            ours, theirs = time_case(shape, layouts[name])
            cells = ["x".join(map(str, shape)), name, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}"]
            lines.append(f"| {' | '.join(cells)} | {theirs / ours:.1f} |")
    if distributed.get_rank() == 0:
        print("\n".join(lines))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
