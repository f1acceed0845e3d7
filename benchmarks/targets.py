"""The speed targets for the CPU, and how results stand against them."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

from .cases import BATCH_NORMS, TINY_ELEMENTS, Case
from .results import Row

PYTORCH = ("eager", "eager-rewritten", "compile")
ONEDNN = ("onednn", "onednn-fused")
NEAR_FLOOR = 1 / 1.25


@dataclass(frozen=True)
class Target:
    """A speed ratio: the time of the fastest of `peers` over that of `ours`."""

    title: str
    applies: Callable[[Row], bool]
    ours: str
    peers: tuple[str, ...] | float
    """Engines, or a time in seconds."""
    mean: float | None = None
    """What the geometric mean must reach."""
    least: float | None = None
    """What every case must reach."""

    def ratios(self, rows: list[Row]) -> dict[Case, float]:
        ratios = {}
        for row in filter(self.applies, rows):
            peer = self.peers if isinstance(self.peers, float) else row.seconds(*self.peers)
            if peer and (ours := row.seconds(self.ours)):
                ratios[row.case] = peer / ours
        return ratios

    def is_met(self, ratios: dict[Case, float]) -> bool:
        values = ratios.values()
        return geometric_mean(values) >= (self.mean or 0) and min(values) >= (self.least or 0)


def _tiny(row: Row) -> bool:
    return row.case.elements <= TINY_ELEMENTS


def _step(row: Row) -> bool:
    case = row.case
    return case.training and not (_tiny(row) or case.is_extended) and case.norm != "data"


def _fused_step(row: Row) -> bool:
    return _step(row) and row.case.activation is not None


def _plain_step(row: Row) -> bool:
    return _step(row) and row.case.activation is None


def _batch_step(row: Row) -> bool:
    return row.case.training and row.case.norm in BATCH_NORMS and not row.case.masked


def _data_step(row: Row) -> bool:
    return row.case.training and row.case.norm == "data"


def _inference(row: Row) -> bool:
    return not (row.case.training or _tiny(row) or row.case.is_extended)


def _extended(row: Row) -> bool:
    return row.case.is_extended and not _tiny(row)


def _could_scale(row: Row) -> bool:
    floor, ours = row.seconds("floor"), row.seconds("normkit-rust")
    return row.case.bytes > 1 << 20 and not (floor and ours and floor / ours >= NEAR_FLOOR)


def _overhead(row: Row) -> bool:
    return row.case.use == "overhead"


_TORCH, _RUST = "normkit-torch", "normkit-rust"
TARGETS = [
    Target("Step with an activation, over PyTorch", _fused_step, _TORCH, PYTORCH, 3, 1.5),
    Target("Step without one, over PyTorch", _plain_step, _TORCH, PYTORCH, 2.3, 1.1),
    Target("BatchNorm step from Rust, over oneDNN", _batch_step, _RUST, ONEDNN, 3, 1.2),
    Target("Large BatchNorm step, over the floor", _batch_step, _RUST, ("floor",), 0.9, 0.7),
    Target(
        "Inference, over PyTorch and ONNX Runtime",
        _inference,
        _TORCH,
        (*PYTORCH, "onnxruntime"),
        2.2,
        1,
    ),
    Target("Large inference, over the floor", _inference, _RUST, ("floor",), 0.95, 0.7),
    Target("Add, modulation or channel axis, over eager", _extended, _TORCH, ("eager",), 4, 2),
    Target("The same, over torch.compile", _extended, _TORCH, ("compile",), 1.5, 1),
    Target("The same, over the floor", _extended, _RUST, ("floor",)),
    Target("All threads over one, off the floor", _could_scale, _RUST, ("normkit-rust-1",), 1.7),
    Target("Tiny call, over PyTorch eager", _tiny, _TORCH, ("eager",), 1.5, 1),
    Target("Overhead from Rust, over 1 µs", _overhead, _RUST, 1e-6, least=1),
    Target("Overhead from C, over 1 µs", _overhead, "normkit-c", 1e-6, least=1),
    Target("From C, over PyTorch eager", lambda _: True, "normkit-c", ("eager",), least=1),
    Target("DataNorm step, over Paddle", _data_step, _TORCH, ("paddle",), 3),
    Target("DataNorm step, over PyTorch", _data_step, _TORCH, PYTORCH, 3),
    Target("From NumPy, over plain NumPy", lambda _: True, "normkit-numpy", ("numpy",)),
]
