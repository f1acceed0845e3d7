"""What is timed. Cases are data: no engine appears here."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

EPS = 1e-5
MOMENTUM = 0.1
LEAK = 0.01
DATA_EPS = 1e-4
DATA_DECAY = 0.9999999
VALID_SHARE = 0.6
PACKED_SAMPLES = 16

LARGE_BYTES = 20_000_000
"""Larger tensors are compared with the floor."""
TINY_ELEMENTS = 8192
"""Up to here, a call's time is mostly overhead."""
COPY_BYTES = 128 << 20
"""What the floor's copy reads, and writes: far more than a cache holds."""

ITEM_BYTES = {"f32": 4, "f64": 8, "f16": 2, "bf16": 2}
BATCH_NORMS = ("batch", "sparse", "folded")
ROW_NORMS = ("layer", "rms")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """One call. `shape` has the channels on axis 1, whichever way `layout` stores them."""

    use: str
    norm: str
    shape: Shape
    activation: str | None = None
    residual: bool = False
    groups: int = 0
    slot_dim: int = 0
    masked: bool = False
    packed: bool = False
    over_channels: bool = False
    """Layer or RMS norm covers axis 1, instead of the last."""
    modulated: bool = False
    """Each sample has a scale and a shift."""
    added: bool = False
    gated: bool = False
    mode: str = "step"
    dtype: str = "f32"
    layout: str = "first"

    @property
    def operation(self) -> str:
        extras = {
            "channels": self.over_channels,
            "add": self.added,
            "gate": self.gated,
            "scale": self.modulated,
            "residual": self.residual,
            self.activation or "": self.activation,
            "slots": self.slot_dim,
            "mask": self.masked,
            "offsets": self.packed,
        }
        norm = f"{self.norm}{self.groups or ''}"
        return "+".join([norm, *(name for name, present in extras.items() if present)])

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.shape))
        layout = [self.layout] if self.has_layouts else []
        return " ".join([self.use, self.operation, shape, self.dtype, *layout, self.mode])

    @property
    def has_layouts(self) -> bool:
        return len(self.shape) > 2 and (self.over_channels or self.norm not in ROW_NORMS)

    @property
    def is_extended(self) -> bool:
        """Whether it has an option that PyTorch's norms lack, and that models write by hand."""
        return self.over_channels or self.modulated or self.added

    @property
    def eps(self) -> float:
        """Wan's norm is written with `normalize`, which has next to none."""
        return 1e-12 if self.over_channels and self.norm == "rms" else EPS

    @property
    def training(self) -> bool:
        return self.mode == "step"

    @property
    def given_statistics(self) -> bool:
        return self.norm == "data" or (self.norm in BATCH_NORMS and not self.training)

    @property
    def channels(self) -> int:
        """The length of the weight."""
        return self.shape[-1 if self.norm in ROW_NORMS and not self.over_channels else 1]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]

    def fewest_tensors(self, cache_bytes: int) -> int:
        """How many tensors must pass through memory, when one thread has this much cache."""
        if self.norm in ROW_NORMS:
            passes = 5 + 3 * self.added + 2 * self.gated if self.training else 2 + 2 * self.added
        elif self.given_statistics:
            passes = 4 if self.training else 2
        elif self.training:
            passes = 5 if 2 * self._group_bytes() <= cache_bytes else 8
        else:
            passes = 2 if self._group_bytes() <= cache_bytes else 3
        return passes + self.residual * (2 if self.training else 1)

    def _group_bytes(self) -> int:
        """What must stay in cache to finish one statistic. Interleaved channels stay together."""
        if self.norm in BATCH_NORMS:
            samples = 1
        else:
            samples = PACKED_SAMPLES if self.packed else self.shape[0]
        planar = self.has_layouts and self.layout == "first"
        return self.bytes // samples // ((self.groups or self.channels) if planar else 1)


def _family(use: str, norm: str, shapes: list[Shape], **options) -> Iterator[Case]:
    """Every mode, type and layout. Training uses bf16 as its half type, and phones use f16."""
    mobile = norm == "folded"
    modes = ["inference"] if mobile else ["step", "inference"]
    for shape, mode, dtype in product(shapes, modes, ["f32", "f16" if mobile else "bf16"]):
        case = Case(use, norm, shape, mode=mode, dtype=dtype, **options)
        yield case
        if case.has_layouts:
            yield replace(case, layout="last")


_RESNET = [
    (32, 64, 112, 112),
    (32, 64, 56, 56),
    (32, 256, 56, 56),
    (32, 256, 14, 14),
    (32, 2048, 7, 7),
]
_MOBILE = [
    (1, 3, 512, 512),
    (1, 32, 112, 112),
    (1, 128, 56, 56),
    (1, 1024, 7, 7),
    (32, 1, 256, 256),
]
_POINTS = [(1000000, 32), (200000, 32), (200000, 96), (20000, 256)]
_CLICKS = [(512, 1100), (4096, 1100)]
_IMAGES = [(2, 320, 64, 64), (1, 128, 512, 512)]
_TOKENS = [(4096, 768), (2048, 4096), (1, 4096)]
_PATCHES = [(2, 1024, 1152), (1, 4096, 3072)]

CASES = [
    *_family("resnet", "batch", _RESNET, activation="relu"),
    *_family("resnet", "batch", _RESNET, activation="relu", residual=True),
    *_family("resnet", "batch", _RESNET),
    *_family("detection", "batch", [(8, 64, 160, 160), (16, 672, 14, 14)], activation="silu"),
    *_family("mobile", "folded", _MOBILE, activation="relu6"),
    *_family("mobile", "folded", _MOBILE, activation="tanh"),
    *_family("points", "sparse", _POINTS, activation="leaky_relu"),
    *_family("tabular", "batch", [(64, 128), (4096, 512), (136000, 16, 16)], activation="relu"),
    *_family("clicks", "data", _CLICKS),
    *_family("clicks", "data", _CLICKS, slot_dim=11),
    *_family("diffusion", "group", _IMAGES, groups=32, activation="silu"),
    *_family("medical", "instance", [(2, 32, 64, 64, 64)], activation="leaky_relu"),
    *_family("speech", "batch", [(16, 512, 1500)], masked=True),
    *_family("speech", "group", [(16, 512, 1500)], groups=32, masked=True),
    *_family("graphs", "instance", [(300000, 64)], packed=True),
    *_family("transformers", "layer", _TOKENS),
    *_family("transformers", "rms", _TOKENS),
    *_family("transformers", "layer", _TOKENS, added=True),
    *_family("transformers", "rms", _TOKENS, added=True),
    *_family("dit", "layer", _PATCHES, modulated=True),
    *_family("dit", "layer", _PATCHES, modulated=True, added=True, gated=True),
    *_family("convnext", "layer", [(32, 96, 56, 56), (8, 384, 14, 14)], over_channels=True),
    *_family("video", "rms", [(1, 96, 4, 240, 416)], over_channels=True, activation="silu"),
    # So little data that the time is all overhead.
    Case("overhead", "batch", (2, 8), mode="inference"),
    Case("overhead", "layer", (1, 16), mode="inference"),
]


def quick(cases: list[Case]) -> list[Case]:
    """The smallest f32 case of each operation, as a step where it has one."""
    chosen: dict[str, Case] = {}
    for case in sorted(
        cases, key=lambda case: (not case.training, case.dtype != "f32", case.bytes)
    ):
        chosen.setdefault(case.operation, case)
    return [case for case in cases if case in chosen.values()]


def sweep(seed: int, count: int, largest: float) -> list[Case]:
    """Random cases, spread evenly over the orders of magnitude from 100 to `largest` elements."""
    rng = random.Random(seed)
    drawn = iter(lambda: _draw(rng), None)
    return list(islice((case for case in drawn if case.elements <= largest), count))


def _draw_shape(rng: random.Random, rank: int, values: Callable[[Shape], int]) -> Shape:
    """`values` counts those of one statistic."""
    while True:
        shares = [rng.random() for _ in range(rank)]
        digits = rng.uniform(2, 8)
        shape = tuple(round(10 ** (digits * share / sum(shares))) for share in shares)
        # With a handful, gradients cancel and no check can judge them.
        if values(shape) >= 8 and 100 <= math.prod(shape) <= 10**8:
            return shape


def _draw_extended(rng: random.Random, case: Case) -> Case:
    if rng.random() < 0.5:
        shape = _draw_shape(rng, rng.randint(3, 5), lambda shape: shape[1])
        layout, activation = rng.choice(["first", "last"]), rng.choice([None, "silu"])
        return replace(case, shape=shape, over_channels=True, layout=layout, activation=activation)
    added, modulated, gated = rng.choice([(1, 0, 0), (0, 1, 0), (1, 1, 1)])
    shape = _draw_shape(rng, 3, lambda shape: shape[2])
    return replace(
        case, shape=shape, added=bool(added), modulated=bool(modulated), gated=bool(gated)
    )


def _values(norm: str, shape: Shape) -> int:
    if norm == "data":
        return math.prod(shape)
    return math.prod(shape) // shape[1] if norm == "batch" else math.prod(shape[2:] or shape[1:])


def _draw(rng: random.Random) -> Case:
    norm = rng.choice(["batch", "batch", "group", "instance", "layer", "rms", "data"])
    mode, dtype = rng.choice(["step", "inference"]), rng.choice(list(ITEM_BYTES))
    if norm in ROW_NORMS and rng.random() < 0.4:
        return _draw_extended(rng, Case("sweep", norm, (), mode=mode, dtype=dtype))
    rank = 2 if norm in (*ROW_NORMS, "data") else rng.randint(2 if norm == "batch" else 3, 5)
    shape = _draw_shape(rng, rank, lambda shape: _values(norm, shape))
    divisors = [groups for groups in range(1, 65) if shape[1] % groups == 0]
    fused = norm != "data"
    return Case(
        "sweep",
        norm,
        shape,
        activation=rng.choice([None, "relu", "leaky_relu", "silu", "tanh"]) if fused else None,
        residual=fused and rng.random() < 0.25,
        groups=rng.choice(divisors) if norm == "group" else 0,
        mode=mode,
        dtype=dtype,
        layout=rng.choice(["first", "last"]) if rank > 2 else "first",
    )
