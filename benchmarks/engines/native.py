"""normkit's slice interface, oneDNN and the copy, each timed inside a library of drivers/."""

import ctypes
import functools
import json
import subprocess
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_size_t, c_void_p

import torch

from ..cases import BATCH_NORMS, COPY_BYTES, EPS, LEAK
from ..environment import CACHE, ONEDNN, ROOT
from ..inputs import DTYPES, Inputs, stored_shape
from .base import Results, Runner, UnsupportedError

_Fail = CFUNCTYPE(None, c_char_p)
_SIZES = ["channels", "channels_last", "training", "groups", "slot_dim", "samples", "threads"]
_EXTRAS = ["branch", "dtotal", "scale", "shift", "gate"]
_INPUTS = ["x", "dy", "residual", "weight", "bias", "mean", "variance", "summary", "mask"]


class Call(ctypes.Structure):
    """What both drivers take. `shape` is in the order of memory."""

    _fields_ = (
        *((name, c_char_p) for name in ["norm", "activation", "dtype", "parameter_dtype"]),
        ("rank", c_size_t),
        ("shape", c_size_t * 5),
        *((name, c_size_t) for name in _SIZES),
        *((name, c_double) for name in ["eps", "leak"]),
        *((name, c_void_p) for name in [*_INPUTS, "offsets"]),
        *((name, c_void_p) for name in ["y", "dx", "dresidual", "dweight", "dbias"]),
        ("over_channels", c_size_t),
        *((name, c_void_p) for name in [*_EXTRAS, "total", "dbranch", "dscale", "dshift", "dgate"]),
    )


_TimeCalls = CFUNCTYPE(c_double, POINTER(Call), c_size_t, _Fail)


@functools.cache
def _rust_driver() -> ctypes.CDLL:
    build = ["cargo", "build", "--release", "--package", "normkit-bench-driver"]
    log = subprocess.check_output([*build, "--message-format=json-render-diagnostics"], cwd=ROOT)
    artifacts = [entry for entry in map(json.loads, log.splitlines()) if "filenames" in entry]
    library = ctypes.CDLL(artifacts[-1]["filenames"][0])
    library.time_copy.argtypes = [c_void_p, c_void_p, c_size_t, c_size_t, c_bool]
    library.time_copy.restype = c_double
    return library


@functools.cache
def onednn_driver() -> ctypes.CDLL:
    if not (ONEDNN / "include/dnnl.hpp").exists():
        raise UnsupportedError("not installed: see benchmarks/README.md")
    source, built = ROOT / "benchmarks/drivers/onednn.cpp", CACHE / "onednn-driver.so"
    if not built.exists() or built.stat().st_mtime < source.stat().st_mtime:
        paths = [f"-I{ONEDNN}/include", f"-L{ONEDNN}/lib", f"-Wl,-rpath,{ONEDNN}/lib"]
        options = ["-std=c++17", "-O2", "-Wall", "-shared", "-fPIC", *paths]
        subprocess.check_call(["c++", *options, source, "-ldnnl", "-o", built])
    library = ctypes.CDLL(built)
    library.version.restype = c_char_p
    return library


def _runner(time_calls: Callable, data: Inputs, threads: int, refusal: type[Exception]) -> Runner:
    case = data.case
    sources = {"y": data.x} | (data.differentiable if case.training else {})
    if case.added:
        sources["total"] = data.x
    outputs = {name: torch.full_like(source, torch.nan) for name, source in sources.items()}
    buffers = {name: getattr(data, name) for name in [*_INPUTS, *_EXTRAS]} | outputs
    if "dbranch" in outputs and not case.gated:
        # Without a gate the two gradients are one tensor, as in PyTorch.
        outputs["dbranch"], buffers["dbranch"] = outputs["dx"], None
    buffers["offsets"] = torch.tensor(data.offsets) if case.packed else None
    type_names = {dtype: name.encode() for name, dtype in DTYPES.items()}
    call = Call(
        norm=case.norm.encode(),
        activation=(case.activation or "none").encode(),
        dtype=type_names[data.x.dtype],
        parameter_dtype=type_names[data.mean.dtype],
        rank=data.x.ndim,
        shape=stored_shape(case),
        channels=case.channels,
        channels_last=case.layout == "last",
        over_channels=case.over_channels,
        training=case.training,
        groups=case.groups,
        slot_dim=case.slot_dim,
        samples=len(data.lengths),
        threads=threads,
        eps=EPS,
        leak=LEAK,
        **{name: tensor.data_ptr() for name, tensor in buffers.items() if tensor is not None},
    )

    def time(calls: int) -> float:
        reasons: list[bytes] = []
        seconds = time_calls(call, calls, _Fail(reasons.append))
        if reasons:
            raise refusal(reasons[0].decode())
        return seconds

    def first_call() -> Results:
        time(1)
        return outputs

    # Only `close` refers to the buffers, which keeps them alive while `call` points at them.
    return Runner(first_call, time, close=buffers.clear)


def rust(data: Inputs, threads: int | None = None) -> Runner:
    time_calls = _TimeCalls(("time_calls", _rust_driver()))
    return _runner(time_calls, data, threads or torch.get_num_threads(), RuntimeError)


def rust_on_one_thread(data: Inputs) -> Runner | None:
    return rust(data, 1) if torch.get_num_threads() > 1 else None


def onednn(data: Inputs, entry: str = "time_calls") -> Runner | None:
    if data.case.norm not in BATCH_NORMS or data.case.masked:
        return None
    time_calls = _TimeCalls((entry, onednn_driver()))
    return _runner(time_calls, data, torch.get_num_threads(), UnsupportedError)


def onednn_fused(data: Inputs) -> Runner | None:
    """With the flags that fuse ReLU, which are not always faster than a separate primitive."""
    return onednn(data, "time_fused_calls") if data.case.activation == "relu" else None


@functools.cache
def _copy_buffers() -> torch.Tensor:
    return torch.ones(2, COPY_BYTES, dtype=torch.uint8)


@functools.cache
def _streaming_is_faster() -> bool:
    trials = [(_time_copy(streaming), streaming) for streaming in [False, True] * 5]
    return min(trials)[1]


def _time_copy(streaming: bool) -> float:
    source, target = (buffer.data_ptr() for buffer in _copy_buffers())
    threads = torch.get_num_threads()
    return _rust_driver().time_copy(source, target, COPY_BYTES // 64, threads, streaming)


def time_copies(calls: int) -> float:
    """The seconds that copying `COPY_BYTES` that many times takes."""
    return sum(_time_copy(_streaming_is_faster()) for _ in range(calls))
