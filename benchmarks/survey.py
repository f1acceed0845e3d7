"""Checks `convert` and `fold` on many architectures, and counts the norms that they reach."""

import argparse
import copy
import re
import sys
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

import normkit.torch as nt
from normkit.torch._convert.reporting.trial import tensors_in, watch

from .architectures import ARCHITECTURES, Architecture, Inputs

# Many models cast to float32 within a norm, where ours stays in float64.
_TOLERANCE = 1e-4


class Finding(NamedTuple):
    statuses: Counter[str]
    """Of the norms that a training step calls."""
    folded: int
    batch_norms: int
    error: float
    """The largest in any output, gradient or buffer, relative to the largest value of its kind."""
    misses: Counter[str]


def _arguments(inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
    named = {name: value for name, value in inputs.items() if isinstance(name, str)}
    return [value for name, value in inputs.items() if name not in named], named


def _step(model: nn.Module, inputs: Inputs) -> list[list[Tensor]]:
    torch.manual_seed(1)
    args, named = _arguments(copy.deepcopy(inputs))
    with torch.set_grad_enabled(model.training):
        outputs = [y for y in tensors_in(model(*args, **named)) if y.is_floating_point()]
    if model.training:
        sum((y * torch.randn(y.shape)).sum() for y in outputs).backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [outputs, gradients, list(model.state_dict().values())]


def _error(found: list[list[Tensor]], expected: list[list[Tensor]]) -> float:
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs or ours:
            a, b = (torch.cat([t.double().flatten() for t in side]) for side in (ours, theirs))
            errors.append(((a - b).abs().max() / b.abs().max()).item())
    return torch.tensor(errors).max().item()


def _build(architecture: Architecture) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    model = architecture.build().double()
    with torch.no_grad():
        # Fresh norms are the identity, and many a last weight is 0, which would hide a fault.
        for name, values in model.state_dict().items():
            if values.is_floating_point() and (values.dim() == 1 or not values.any()):
                values.add_(
                    torch.rand_like(values) * 0.2
                    if "var" in name
                    else torch.randn_like(values) * 0.1
                )
    inputs = architecture.inputs()
    return model, {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def examine(architecture: Architecture) -> Finding:
    original, inputs = _build(architecture)
    converted, errors = nt.convert(copy.deepcopy(original)), []
    with watch() as ran:
        found = _step(converted.train(), inputs)
    calls = set()
    forecast = {entry.name: entry for entry in nt.report(converted)}
    for name in forecast:
        original.get_submodule(name).register_forward_pre_hook(lambda *_, n=name: calls.add(n))
    errors.append(_error(found, _step(original.train(), inputs)))
    statuses: Counter[str] = Counter()
    misses: Counter[str] = Counter()
    for name in calls:
        module = converted.get_submodule(name)
        status = min((one.status for one in ran.of(module)), default="skipped")
        statuses[status] += 1
        said = forecast[name]
        if status == "skipped" or (said.status == "fused" and status != "fused"):
            misses[
                f"{type(module).__name__} is {status}; report says {said.status}: {said.detail}"
            ] += 1

    for model in (original, converted):
        model.eval().zero_grad()
    expected = _step(original, inputs)
    errors.append(_error(_step(converted, inputs), expected))
    folded = nt.fold(converted)
    with watch() as ran:
        errors.append(_error(_step(folded, inputs), expected))
    norms = [module for module in folded.modules() if hasattr(module, "running_var")]
    norms = [norm for norm in norms if norm.running_var is not None]
    count = sum({one.status for one in ran.of(norm)} == {"folded"} for norm in norms)
    return Finding(statuses, count, len(norms), torch.tensor(errors).max().item(), misses)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument(
        "filters", nargs="*", type=re.compile, help="patterns that a name must contain"
    )
    filters = parser.parse_args().filters
    warnings.simplefilter("ignore")
    names = [name for name in ARCHITECTURES if all(part.search(name) for part in filters)]
    print("| Architecture | Norms | On the engine | Fused | BatchNorms folded | Largest error |")
    print("|---|---|---|---|---|---|")
    findings = {}
    for name in tqdm(names, leave=False, disable=None):
        statuses, folded, batch_norms, error, _ = findings[name] = examine(ARCHITECTURES[name])
        counts = (statuses.total(), statuses.total() - statuses["skipped"], statuses["fused"])
        cells = (name, *counts, f"{folded} of {batch_norms}" if batch_norms else "", f"{error:.0e}")
        tqdm.write(f"| {' | '.join(map(str, cells))} |")
    total = sum((finding.statuses for finding in findings.values()), Counter[str]())
    reached = total.total() - total["skipped"]
    print(
        f"\n{len(names)} architectures: {reached} of {total.total()} norms on the engine,",
        f"{total['fused']} fused.",
    )
    for name, finding in findings.items():
        for miss, count in finding.misses.items():
            print(f"- {name}, {count} of them: {miss}")
    sys.exit(not all(finding.error <= _TOLERANCE for finding in findings.values()))


if __name__ == "__main__":
    main()
