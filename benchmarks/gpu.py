"""Times the suite's cases on a CUDA device, beside eager PyTorch, `torch.compile` and a copy.

Run it as `python -m benchmarks.gpu`. Device time is that of a replayed CUDA graph, and wall time
that of calls from Python.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import torch

from normkit.torch._convert.reporting.turns import Measure, medians, stopwatch

from .cases import CASES, Case
from .check import Reference
from .engines import ours, pytorch
from .engines.base import Runner
from .inputs import Inputs, make_inputs

ENGINES = {"normkit": ours.from_torch, "eager": pytorch.eager, "compile": pytorch.compiled}
LARGE_BYTES = 100_000_000
ROUNDS = 5

Row = dict[str, str | float | bool]


def _for_a_gpu(case: Case) -> Case:
    if case.use == "resnet":
        return replace(case, shape=(256, *case.shape[1:]))
    return replace(case, shape=(2, 32, 128, 128, 128)) if case.use == "medical" else case


GPU_CASES = [
    *(_for_a_gpu(case) for case in CASES if case.use != "overhead"),
    *(
        replace(case, shape=(1, 128, 20, 256, 256))
        for case in CASES
        if case.shape[2:] == (512, 512) and case.groups
    ),
]


def _prepare(case: Case, engines: list[str]) -> tuple[Inputs, dict[str, Runner]]:
    with torch.device("cuda"):
        data = make_inputs(case)
        return data, {name: ENGINES[name](data.private()) for name in engines}


def _graphed(call: Callable[[], object], repeats: int) -> Measure:
    """Returns what measures the device time of one call."""
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would collect garbage first, which takes longer than the timing.
    graph.capture_begin()
    for _ in range(repeats):
        call()
    graph.capture_end()

    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats

    return measure


def _wall(runner: Runner, repeats: int) -> Measure:
    measure = stopwatch(lambda: runner.time(repeats), wait=torch.cuda.synchronize)
    return lambda: measure() / repeats


def _copy_rate() -> float:
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    copy = _graphed(lambda: target.copy_(source), 4)
    return 2 * source.nbytes / medians({"copy": copy}, ROUNDS)["copy"]


def _warm(case: Case, engines: list[str]) -> None:
    """Fills the compilers' caches on disk."""
    for runner in _prepare(case, engines)[1].values():
        runner.first_call()
    del runner
    torch.cuda.empty_cache()


def _time(case: Case, engines: list[str], rate: float) -> Row:
    (data, runners), repeats = _prepare(case, engines), 2 if case.bytes > LARGE_BYTES else 10
    measures = {}
    torch.cuda.empty_cache()
    for name, runner in runners.items():
        results = runner.first_call()
        if name == "normkit":
            with torch.device("cuda"):
                if fault := Reference(data).fault(results):
                    sys.exit(f"{case.name}: {fault}")
        del results
        measures[name] = _graphed(lambda runner=runner: runner.time(1), repeats)
        measures[f"{name} wall"] = _wall(runner, 3 * repeats)
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    return {
        "case": case.name,
        "large": case.bytes > LARGE_BYTES,
        "fused step": case.training and case.activation is not None,
        "floor": case.fewest_tensors(cache_bytes) * case.bytes / rate,
        **medians(measures, ROUNDS),
    }


def _ratios(row: Row) -> dict[str, float]:
    peers = [name for name in ("eager", "compile") if name in row]
    ratios = {"floor": row["floor"] / row["normkit"]}
    ratios |= {name: row[name] / row["normkit"] for name in peers}
    if peers:
        ratios["wall"] = min(row[f"{name} wall"] for name in peers) / row["normkit wall"]
    return ratios


def _summarize(rows: list[Row]) -> None:
    for title, column, chosen in [
        ("Tensors over 100 MB, share of the floor's rate", "floor", "large"),
        ("Steps with an activation, device time over eager", "eager", "fused step"),
        ("Steps with an activation, device time over torch.compile", "compile", "fused step"),
        ("Steps with an activation, wall time over the faster peer", "wall", "fused step"),
        ("All cases, device time over eager", "eager", "case"),
        ("All cases, device time over torch.compile", "compile", "case"),
        ("All cases, wall time over the faster peer", "wall", "case"),
    ]:
        found = [
            (ratio, row["case"])
            for row in rows
            if row[chosen] and (ratio := _ratios(row).get(column))
        ]
        if found:
            mean, (least, name) = geometric_mean(ratio for ratio, _ in found), min(found)
            print(f"{title}: {mean:.2f} over {len(found)} cases, least {least:.2f} ({name})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for the cases' names")
    parser.add_argument("--compile", default="", help="likewise, for those that torch.compile runs")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile beforehand")
    parser.add_argument("--json", type=Path, help="where to write the times, in seconds")
    options = parser.parse_args()
    cases = [case for case in GPU_CASES if re.search(options.filter, case.name)]
    engines = [list(ENGINES)[: 3 if re.search(options.compile, case.name) else 2] for case in cases]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        list(pool.map(_warm, cases, engines))

    # A graph cannot be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    rate, rows = _copy_rate(), []
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, copy {rate / 1e9:.0f} GB/s"
    )
    print(
        f"{'case':68}{'us':>8}{'wall us':>8}  speed over: floor, eager, compile, peers' wall time"
    )
    for case, names in zip(cases, engines, strict=True):
        rows.append(row := _time(case, names, rate))
        ratios = _ratios(row)
        cells = (
            f"{ratios[name]:6.2f}" if name in ratios else "     -"
            for name in ["floor", "eager", "compile", "wall"]
        )
        print(
            f"{case.name:68}{row['normkit'] * 1e6:8.1f}{row['normkit wall'] * 1e6:8.1f}",
            *cells,
            flush=True,
        )
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
    _summarize(rows)


if __name__ == "__main__":
    main()
