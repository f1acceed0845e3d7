"""Prints the largest error of normkit's and of PyTorch's f32 outputs, as the mean grows.

Run it as `python -m benchmarks.accuracy`.
"""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F

import normkit.torch.functional as NF

SHAPE, GROUPS = (8, 64, 56, 56), 32
DATA = [(0, 1), (100, 0.01), (10_000, 1), (1_000_000, 1)]
NORMS: dict[str, Callable[[ModuleType, Tensor], Tensor]] = {
    "Batch": lambda api, x: api.batch_norm(x, None, None, training=True),
    "Group": lambda api, x: api.group_norm(x, GROUPS),
    "Instance": lambda api, x: api.instance_norm(x),
    "Layer": lambda api, x: api.layer_norm(x, SHAPE[1:]),
}


def errors(norm: Callable[[ModuleType, Tensor], Tensor], x: Tensor, mean: float) -> str:
    # No norm depends on the mean, and in f64 it comes off these values exactly.
    exact = norm(F, x.double().contiguous() - mean)
    return " / ".join(f"{(norm(api, x) - exact).abs().max():.0e}" for api in (NF, F))


def main() -> None:
    torch.manual_seed(0)
    noise = torch.randn(SHAPE)
    lines = [["Norm", "Channels", *(f"{mean:g} ± {deviation:g}" for mean, deviation in DATA)]]
    lines.append(["---"] * len(lines[0]))
    for name, norm in NORMS.items():
        layouts = {"first": torch.contiguous_format, "last": torch.channels_last}
        for layout in layouts if name in ("Batch", "Group") else ["first"]:
            arranged = noise.contiguous(memory_format=layouts[layout])
            cells = [errors(norm, mean + deviation * arranged, mean) for mean, deviation in DATA]
            lines.append([name, layout, *cells])
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")


if __name__ == "__main__":
    main()
