"""Where the peers live, and the settings that must be made before Python starts."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("NORMKIT_CACHE", "~/.cache/normkit")).expanduser()
ONEDNN = CACHE / "onednn"
PADDLE_PYTHON = CACHE / "paddle/bin/python"

_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def enter(threads: int, warm_allocator: bool) -> None:
    """Starts the program again if its environment lacks any of the settings."""
    settings = {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "RAYON_NUM_THREADS": str(threads),
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
        **(_WARM_ALLOCATOR if warm_allocator else {}),
    }
    # conda's oneDNN needs a newer C++ library than the system's, which PyTorch would load first.
    if (library := ONEDNN / "lib/libstdc++.so.6").exists():
        settings["LD_PRELOAD"] = str(library)
    inherited = {name: value for name, value in os.environ.items() if name not in _WARM_ALLOCATOR}
    if inherited | settings != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, inherited | settings)
