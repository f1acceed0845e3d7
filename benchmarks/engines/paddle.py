"""Paddle's `data_norm` operator, in a process of its own that sleeps between its turns."""

import functools
import json
import os
import tempfile
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import torch

from ..environment import PADDLE_PYTHON, ROOT
from ..inputs import Inputs
from .arrays import arrays_like_x
from .base import Results, Runner, UnsupportedError

# One row's time is taken off, which below these would leave little but noise.
FEWEST_ROWS = 16
FEWEST_VALUES = 2**16


@functools.cache
def _worker() -> Popen:
    if not PADDLE_PYTHON.exists():
        raise UnsupportedError("not installed: see benchmarks/README.md")
    command = [PADDLE_PYTHON, "-m", "benchmarks.drivers.paddle_worker"]
    # The operator is serial, and Paddle warns about any other thread count.
    quiet = os.environ | {"OMP_NUM_THREADS": "1", "GLOG_minloglevel": "2"}
    return Popen(command, cwd=ROOT, env=quiet, stdin=PIPE, stdout=PIPE, text=True)


def _ask(calls: int, **request: object) -> float:
    print(json.dumps({"calls": calls, **request}), file=_worker().stdin, flush=True)
    return float(_worker().stdout.readline())


def paddle(data: Inputs) -> Runner | None:
    case = data.case
    if case.norm != "data":
        return None
    if case.dtype not in ("f32", "f64"):
        raise UnsupportedError(f"no {case.dtype} kernel")
    if case.shape[0] < FEWEST_ROWS or data.x.numel() < FEWEST_VALUES:
        raise UnsupportedError("too small to tell its time from the executor's")
    arrays = arrays_like_x(data) | {"summary": data.summary.numpy()}

    def first_call() -> Results:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "arrays.npz")
            np.savez(path, **arrays)
            _ask(1, path=str(path), slot_dim=case.slot_dim)
            results = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
        if case.slot_dim and case.training:
            # Paddle gives dead slots a gradient, which normkit does not copy.
            results["dx"] *= data.x[:, :: case.slot_dim].repeat_interleave(case.slot_dim, 1) != 0
        return results

    return Runner(first_call, _ask)
