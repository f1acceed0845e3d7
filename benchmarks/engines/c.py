"""normkit's C interface, timed inside drivers/c.cpp."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_double, c_size_t, c_void_p, py_object, pythonapi

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..cases import BATCH_NORMS, DATA_EPS, Case
from ..environment import ONEDNN, ROOT
from ..inputs import Inputs
from .base import Runner, UnsupportedError
from .native import blank_outputs, compile_driver, driver_runner, rust_library

_KINDS = ["batch", "instance", "group", "layer", "channel", "folded", "data"]
_NOTHING, _WEIGH_NEW, _SUMMARY = 0, 1, 4
_SIZES = ["kind", "update", "remove_mean", "groups", "slot_dim"]
_BOTH_PASSES = ["x", "weight", "bias", "residual", "scale", "shift", "branch", "gate", "mask"]

_address = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))


class _Operand(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("tensor", c_void_p))


class Call(ctypes.Structure):
    """The settings, and the operands of each pass."""

    _fields_ = (
        ("activation", c_char_p),
        ("eps", c_double),
        *((name, c_size_t) for name in _SIZES),
        *((name, POINTER(_Operand)) for name in ["forward", "backward"]),
        *((name, c_size_t) for name in ["forward_count", "backward_count"]),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    if not (ONEDNN / "include/dlpack").exists():
        raise UnsupportedError("DLPack's header is not installed: see benchmarks/README.md")
    library = rust_library("normkit_c")
    includes = [f"-I{ROOT}/crates/normkit-c/include", f"-I{ONEDNN}/include"]
    return compile_driver("c", ["-fopenmp", *includes, str(library)])


def _kind(case: Case) -> str:
    if case.norm in BATCH_NORMS:
        return "batch"
    return "channel" if case.over_channels else {"rms": "layer"}.get(case.norm, case.norm)


def _state(data: Inputs) -> tuple[int, dict[str, Tensor]]:
    """What a forward pass does to its state, and that state."""
    training = data.case.training
    if data.case.norm == "data":
        names = ["batch_size", "batch_sum", "batch_square_sum"]
        return _SUMMARY if training else _NOTHING, dict(zip(names, data.summary, strict=True))
    if data.case.norm in BATCH_NORMS:
        running = {"running_mean": data.mean, "running_var": data.variance}
        return _WEIGH_NEW if training else _NOTHING, running
    return _NOTHING, {}


def from_c(data: Inputs) -> Runner:
    case, (update, state), outputs = data.case, _state(data), blank_outputs(data)
    shared = {name: getattr(data, name) for name in _BOTH_PASSES}
    shared["offsets"] = torch.tensor(data.offsets) if case.packed else None
    gradients = {name: value for name, value in outputs.items() if name.startswith("d")}
    if not case.gated:
        gradients.pop("dbranch", None)
    forward = shared | state | {"y": outputs["y"], "total": outputs.get("total")}
    backward = shared | gradients | {"dy": data.dy, "dtotal": data.dtotal}
    backward["x"] = outputs.get("total", data.x)

    capsules = []

    def operands(tensors: dict[str, Tensor | None]) -> ctypes.Array:
        named = {name: to_dlpack(at.detach()) for name, at in tensors.items() if at is not None}
        capsules.append(named)
        entries = [(name.encode(), _address(at, b"dltensor")) for name, at in named.items()]
        return (_Operand * len(entries))(*entries)

    first, second = operands(forward), operands(backward if case.training else {})
    call = Call(
        activation=case.activation and case.activation.encode(),
        eps=DATA_EPS if case.norm == "data" else case.eps,
        kind=_KINDS.index(_kind(case)),
        update=update,
        remove_mean=case.norm != "rms",
        groups=case.groups or 1,
        slot_dim=case.slot_dim,
        forward=first,
        backward=second,
        forward_count=len(first),
        backward_count=len(second),
    )
    return driver_runner(_driver().time_calls, call, outputs, capsules.clear, RuntimeError)
