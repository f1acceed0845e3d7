"""Living in a user's process: its threads, its forks and its memory."""

import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import normkit.numpy as nk
import normkit.torch.functional as NF


def run_python(source):
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], check=True, timeout=60)


def test_it_does_not_import_pytorch():
    run_python("""
        import sys
        import normkit.numpy as nk
        assert nk.layer_norm([1, 3], 2, eps=0).tolist() == [-1, 1]
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize(
    "setup",
    [
        "import numpy as arrays, normkit.numpy as api; api.set_num_threads(2)",
        "import torch as arrays, normkit.torch.functional as api; arrays.set_num_threads(2)",
    ],
    ids=["numpy", "torch"],
)
def test_a_fork_after_threads_have_run_does_not_hang(setup):
    run_python(f"""
        import os, signal
        {setup}
        x = arrays.ones((2048, 1024))
        api.rms_norm(x, 1024)
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(api.rms_norm(x, 1024, eps=0)[-1, -1] != 1))
        assert os.wait()[1] == 0
    """)


def test_arrays_from_many_threads():
    inputs = np.random.default_rng(0).normal(size=(8, 300, 400)).astype(np.float32)

    def step(x):
        saved = nk.Saved()
        return nk.backward(saved, nk.layer_norm(x, 400, activation="silu", saved=saved)).dx

    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(step, [*inputs] * 5)), [*map(step, inputs)] * 5)


@pytest.mark.parametrize(("api", "arrays"), [(nk, np), (NF, torch)], ids=["numpy", "torch"])
def test_a_long_call_lets_other_threads_run(api, arrays):
    x, calling, seen = arrays.ones((2000, 2000)), [True], []

    def call():
        while calling:
            seen.append("before")
            api.layer_norm(x, 2000)
            seen.pop()

    # With no forced switches, this thread runs again only if a call gives the lock up.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=call)
    sys.setswitchinterval(30)
    try:
        start = time.monotonic()
        thread.start()
        during, waited = list(seen), time.monotonic() - start
    finally:
        calling.clear()
        sys.setswitchinterval(interval)
        thread.join()
    assert during == ["before"] and waited < 30


def test_a_size_that_cannot_be_allocated_is_an_error():
    with pytest.raises(MemoryError):
        nk.layer_norm(np.broadcast_to(np.float32(1), (2**30, 2**20)), 2**20)
    with pytest.raises(RuntimeError, match="allocate"):
        NF.layer_norm(torch.ones(1).expand(2**30, 2**20), 2**20)
    with pytest.raises(MemoryError, match="cannot allocate"):
        nk.instance_norm(np.empty((2**30, 2**20, 0), np.float32), saved=nk.Saved())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_100_000_steps_leak_nothing():
    run_python("""
        import gc, pathlib, sys
        import numpy as np, torch
        import normkit.numpy as nk, normkit.torch as nt

        layer, x = nt.BatchNorm1d(4, activation="relu"), torch.randn(6, 4, requires_grad=True)
        array, mask = np.ones((6, 4), ">f4"), torch.ones(6, 1, dtype=torch.bool)

        def held_after(steps):
            for _ in range(steps):
                torch.autograd.grad(layer(x, residual=x, mask=mask), x, x)
                saved = nk.Saved()
                nk.backward(saved, nk.group_norm(array, 2, offsets=[0, 6], saved=saved))
                try:
                    nk.group_norm(array, 3)
                except ValueError:
                    pass
            gc.collect()
            sys._clear_type_cache()  # It holds a few hundred names, which come and go.
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            return pages, sys.getallocatedblocks(), sum(map(sys.getrefcount, (x, array, mask)))

        before, after = held_after(2000), held_after(100_000)
        # A leak of 8 bytes a step would be 195 pages.
        assert (np.subtract(after, before) < (100, 100, 1)).all(), (before, after)
    """)
