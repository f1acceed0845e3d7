"""Times whole models before and after `convert`, beside torch.compile."""

import argparse
import copy
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

import normkit.torch as nt
from normkit.torch._convert.reporting.trial import peak_bytes
from normkit.torch._convert.reporting.turns import Measure, medians, stopwatch

from . import environment
from .networks import NETWORKS as CLASSIC
from .networks import SMALL, WITH_WRITTEN_NORMS, Network

NETWORKS = CLASSIC | WITH_WRITTEN_NORMS | SMALL

HEAVY = re.compile(r"aten::\w*(conv|linear|mm$|pool|cat$|attention|upsample|pad|dropout)")

FORMS: dict[str, Callable[[nn.Module], Callable]] = {
    "eager": lambda model: model,
    "compile": torch.compile,
    "convert": nt.convert,
    "convert+compile": lambda model: torch.compile(nt.convert(model)),
    "fold": nt.fold,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", type=re.compile, help="patterns that a model's name must all contain")
    add("--device", type=torch.device, default="cpu")
    add("--modes", nargs="+", choices=["training", "inference"], default=["training", "inference"])
    add("--forms", nargs="+", choices=list(FORMS)[1:], default=["compile", "convert", "fold"])
    add("--layout", nargs="+", choices=["first", "last"], default=["last"], help="of the channels")
    add("--batch", type=int, nargs="+", default=[0], help="default: 16, and less for large samples")
    add("--seconds", type=float, default=0, help="goes on with more rounds for this long")
    add("--rounds", type=int, default=5, help="0 only checks, and fills torch.compile's cache")
    add("--outside", action="store_true", help="time only what lies outside the heavy operators")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--allocator", choices=["warm", "default"], default="warm")
    add("--output", type=Path, metavar="JSON", help="results to create, or to add to")
    return parser


def _stepper(network: Network, model: nn.Module, form: str, x: Tensor) -> Callable[[], Tensor]:
    run = FORMS[form](model)

    def step() -> Tensor:
        if model.training:
            torch.manual_seed(0)
        with torch.set_grad_enabled(model.training):
            y = network.run(run, x)
        if model.training:
            y.square().mean().backward()
            model.zero_grad()
        return y.detach()

    return step


def _outside(measure: Measure) -> Measure:
    """Takes off the time in heavy operators. That leaves norms, activations, adds and Python."""

    def outside() -> float:
        with torch.autograd.profiler.profile() as profile:
            seconds = measure()
        events = profile.kineto_results.events()
        spans = sorted((one.start_ns(), one.end_ns()) for one in events if HEAVY.match(one.name()))
        reached = 0
        for start, end in spans:
            seconds -= max(end - max(start, reached), 0) / 1e9
            reached = max(reached, end)
        return seconds

    return outside


def _measure(
    network: Network, mode: str, layout: str, batch: int, options: argparse.Namespace
) -> dict[str, dict]:
    torch.compiler.reset()
    torch.manual_seed(0)
    x = torch.randn(batch, *network.sample, device=options.device)
    model = network.build().to(options.device).train(mode == "training")
    if layout == "last" and x.dim() > 3:
        order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        x = x.contiguous(memory_format=order)
        for parameter in model.parameters():
            if parameter.dim() == x.dim():
                parameter.data = parameter.data.contiguous(memory_format=order)
    forms = ["eager", *(form for form in options.forms if form != "fold" or not model.training)]
    steps = {form: _stepper(network, copy.deepcopy(model), form, x) for form in forms}

    outputs = {form: step() for form, step in steps.items()}
    for form in {"convert", "fold"}.intersection(forms):
        # A compiler draws dropout's masks differently, so only these can be compared.
        tolerance = 0.02 * outputs["eager"].abs().max().item()
        torch.testing.assert_close(outputs[form], outputs["eager"], rtol=0, atol=tolerance)
    if not options.rounds:
        return {}
    peaks = {form: peak_bytes(step, options.device) for form, step in steps.items()}
    wait = torch.get_device_module(options.device).synchronize
    measures = {form: stopwatch(step, wait=wait) for form, step in steps.items()}
    if options.outside:
        measures = {form: _outside(measure) for form, measure in measures.items()}
    seconds = medians(measures, options.rounds, options.seconds)
    return {form: {"seconds": seconds[form], "bytes": peaks[form]} for form in forms}


def _table(results: dict[str, dict[str, dict]]) -> str:
    forms = [form for form in FORMS if any(form in row for row in results.values())]

    def cell(row: dict[str, dict], form: str) -> str:
        if form not in row:
            return ""
        seconds = row[form]["seconds"]
        ratio = "" if form == "eager" else f" ({row['eager']['seconds'] / seconds:.2f}x)"
        return f"{seconds * 1e3:.4g} ms{ratio}, {row[form]['bytes'] / 2**20:.0f} MiB"

    lines = [["Model", *forms], ["---"] * (len(forms) + 1)]
    lines += [[name, *(cell(row, form) for form in forms)] for name, row in results.items() if row]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    options = _parser().parse_args()
    environment.enter(options.threads, options.allocator == "warm")
    names = [name for name in NETWORKS if all(part.search(name) for part in options.filters)]
    if not names:
        raise SystemExit(f"no model matches the filters; they are {', '.join(NETWORKS)}")
    path = options.output
    results = json.loads(path.read_text()) if path and path.exists() else {}
    cases = itertools.product(options.modes, names, options.layout, options.batch)
    for mode, name, layout, batch in tqdm(list(cases), leave=False, disable=None):
        network, size = NETWORKS[name], batch or NETWORKS[name].batch
        label = f"{name}, {mode}, channels {layout}, batch {size}"
        results[label] = _measure(network, mode, layout, size, options)
        if path:
            path.write_text(json.dumps(results, indent=1) + "\n")
    print(_table(results))


if __name__ == "__main__":
    main()
