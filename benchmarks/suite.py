"""Runs cases in order and records them."""

import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
from tqdm import tqdm

from .cases import Case
from .engines import ENGINES, native
from .engines.base import UnsupportedError
from .inputs import make_inputs
from .results import ResultFile
from .timing import measure


def describe_setup(allocator: str) -> dict:
    """The conditions that times depend on."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    versions = {name: version(name) for name in ["torch", "onnxruntime", "numpy"]}
    with suppress(UnsupportedError):
        versions["oneDNN"] = native.onednn_driver().version().decode()
    return {
        "device": "cpu",
        "processor": torch.cpu.get_capabilities()["cpu_name"],
        "cache_bytes": 1024 * max(int(size.read_text().strip("K\n")) for size in sizes),
        "threads": torch.get_num_threads(),
        "allocator": allocator,
        "versions": versions,
    }


def select_engines(pattern: str) -> list[str]:
    if engines := [name for name in ENGINES if re.fullmatch(pattern, name)]:
        return engines
    raise SystemExit(
        f"--engines: expected a match for some of {', '.join(ENGINES)}, found {pattern}"
    )


def compile_cases(cases: list[Case]) -> None:
    """Fills Inductor's disk cache, so that a later run spends its time on timing."""
    for case in tqdm(cases, "compiling", unit="case"):
        ENGINES["compile"](make_inputs(case).private()).first_call()


def run(cases: list[Case], engines: list[str], results: ResultFile, resume: bool) -> None:
    if results.setup["allocator"] == "warm":
        # The heap keeps these pages, so no engine is the first to touch the memory of its outputs.
        torch.ones(min(40 * max(case.bytes for case in cases), 8 << 30), dtype=torch.uint8)
    progress = tqdm(cases, unit="case")
    for case in progress:
        progress.set_postfix_str(case.name)
        if wanted := results.missing(case, engines) if resume else engines:
            results.add(case, measure(case, wanted))
