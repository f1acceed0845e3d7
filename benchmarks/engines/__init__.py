"""Everything that can run a case. The names of our own engines start with `normkit`."""

from . import native, ours, pytorch
from .base import Engine
from .c import from_c
from .onnx_runtime import onnx_runtime
from .paddle import paddle
from .plain_numpy import plain_numpy

ENGINES: dict[str, Engine] = {
    "normkit-torch": ours.from_torch,
    "eager": pytorch.eager,
    "eager-rewritten": pytorch.rewritten,
    "compile": pytorch.compiled,
    "onnxruntime": onnx_runtime,
    "normkit-rust": native.rust,
    "normkit-rust-1": native.rust_on_one_thread,
    "normkit-c": from_c,
    "onednn": native.onednn,
    "onednn-fused": native.onednn_fused,
    "paddle": paddle,
    "normkit-numpy": ours.from_numpy,
    "numpy": plain_numpy,
}
