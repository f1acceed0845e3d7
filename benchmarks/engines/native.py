"""normkit's slice interface, oneDNN and the copy, each timed inside a library of drivers/."""

import ctypes
import functools
import json
import subprocess
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_size_t, c_void_p
from pathlib import Path

import torch

from ..cases import BATCH_NORMS, COPY_BYTES, LEAK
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


@functools.cache
def _rust_libraries() -> list[Path]:
    """Built together, so that they share one build of the kernels."""
    build = ["cargo", "build", "--release", "-p", "normkit-bench-driver", "-p", "normkit-c"]
    log = subprocess.check_output([*build, "--message-format=json-render-diagnostics"], cwd=ROOT)
    entries = map(json.loads, log.splitlines())
    return [Path(name) for entry in entries for name in entry.get("filenames", [])]


def rust_library(name: str) -> Path:
    return next(path for path in _rust_libraries() if path.name == f"lib{name}.so")


def compile_driver(name: str, options: list[str]) -> ctypes.CDLL:
    source, built = ROOT / f"benchmarks/drivers/{name}.cpp", CACHE / f"{name}-driver.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    usual = ["-std=c++17", "-O2", "-Wall", "-shared", "-fPIC"]
    subprocess.check_call(["c++", *usual, source, *options, "-o", built])
    return ctypes.CDLL(built)


@functools.cache
def _rust_driver() -> ctypes.CDLL:
    library = ctypes.CDLL(rust_library("normkit_bench_driver"))
    library.time_copy.argtypes = [c_void_p, c_void_p, c_size_t, c_size_t, c_bool]
    library.time_copy.restype = c_double
    return library


@functools.cache
def onednn_driver() -> ctypes.CDLL:
    if not (ONEDNN / "include/dnnl.hpp").exists():
        raise UnsupportedError("not installed: see benchmarks/README.md")
    paths = [f"-I{ONEDNN}/include", f"-L{ONEDNN}/lib", f"-Wl,-rpath,{ONEDNN}/lib"]
    library = compile_driver("onednn", [*paths, "-ldnnl"])
    library.version.restype = c_char_p
    return library


def blank_outputs(data: Inputs) -> Results:
    case = data.case
    sources = {"y": data.x} | (data.differentiable if case.training else {})
    if case.added:
        sources["total"] = data.x
    outputs = {name: torch.full_like(source, torch.nan) for name, source in sources.items()}
    if "dbranch" in outputs and not case.gated:
        # Without a gate the two gradients are one tensor, as in PyTorch.
        outputs["dbranch"] = outputs["dx"]
    return outputs


def driver_runner(
    time_calls: Callable,
    call: ctypes.Structure,
    outputs: Results,
    release: Callable[[], None],
    refusal: type[Exception],
) -> Runner:
    """Only `release` refers to the buffers, which keeps them alive while `call` points at them."""
    time_calls.argtypes, time_calls.restype = [POINTER(type(call)), c_size_t, _Fail], c_double

    def time(calls: int) -> float:
        reasons: list[bytes] = []
        seconds = time_calls(call, calls, _Fail(reasons.append))
        if reasons:
            raise refusal(reasons[0].decode())
        return seconds

    def first_call() -> Results:
        time(1)
        return outputs

    return Runner(first_call, time, release)


def _runner(time_calls: Callable, data: Inputs, threads: int, refusal: type[Exception]) -> Runner:
    case, outputs = data.case, blank_outputs(data)
    buffers = {name: getattr(data, name) for name in [*_INPUTS, *_EXTRAS]} | outputs
    if not case.gated:
        buffers["dbranch"] = None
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
        eps=case.eps,
        leak=LEAK,
        **{name: tensor.data_ptr() for name, tensor in buffers.items() if tensor is not None},
    )
    return driver_runner(time_calls, call, outputs, buffers.clear, refusal)


def rust(data: Inputs, threads: int | None = None) -> Runner:
    return _runner(
        _rust_driver().time_calls, data, threads or torch.get_num_threads(), RuntimeError
    )


def rust_on_one_thread(data: Inputs) -> Runner | None:
    return rust(data, 1) if torch.get_num_threads() > 1 else None


def onednn(data: Inputs, entry: str = "time_calls") -> Runner | None:
    if data.case.norm not in BATCH_NORMS or data.case.masked:
        return None
    return _runner(onednn_driver()[entry], data, torch.get_num_threads(), UnsupportedError)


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
