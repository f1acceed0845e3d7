"""The Markdown tables and the chart."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from .cases import COPY_BYTES
from .results import ResultFile, Row
from .targets import PYTORCH, TARGETS

_COLUMNS = {
    "normkit from PyTorch": ["normkit-torch"],
    "Eager": ["eager", "eager-rewritten"],
    "`torch.compile`": ["compile"],
    "ONNX Runtime": ["onnxruntime"],
    "Paddle": ["paddle"],
    "normkit from Rust": ["normkit-rust"],
    "On one thread": ["normkit-rust-1"],
    "normkit from C": ["normkit-c"],
    "oneDNN": ["onednn", "onednn-fused"],
    "Floor": ["floor"],
    "normkit from NumPy": ["normkit-numpy"],
    "Plain NumPy": ["numpy"],
}


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def _milliseconds(seconds: float | None) -> str:
    return (
        np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-") if seconds else ""
    )


def _wanted(value: float | None) -> str:
    return f" (target {value:.3g})" if value else ""


def summary_table(rows: list[Row]) -> str:
    lines = []
    for target in TARGETS:
        if ratios := target.ratios(rows):
            worst = min(ratios, key=ratios.get)
            verdict = "met" if target.is_met(ratios) else "**missed**"
            mean = f"{geometric_mean(ratios.values()):.2f}{_wanted(target.mean)}"
            least = f"{ratios[worst]:.2f}{_wanted(target.least)}"
            verdict = verdict if target.mean or target.least else "none set"
            lines.append([target.title, str(len(ratios)), mean, least, worst.name, verdict])
    return _table(
        ["Speed ratio", "Cases", "Geometric mean", "Least", "Least case", "Target"], lines
    )


def worst_table(rows: list[Row], count: int) -> str:
    """The ratios that are lowest beside their target's mean."""
    ranked = sorted(
        (ratio / (target.mean or 1), case.name, target.title, f"{ratio:.2f}{_wanted(target.mean)}")
        for target in TARGETS
        for case, ratio in target.ratios(rows).items()
    )
    return _table(["Case", "Comparison", "Ratio"], (list(line[1:]) for line in ranked[:count]))


def case_table(rows: list[Row]) -> str:
    columns = {
        title: engines
        for title, engines in _COLUMNS.items()
        if any(row.seconds(*engines) for row in rows)
    }
    lines = []
    for row in rows:
        peer, ours = row.seconds(*PYTORCH, "onnxruntime", "paddle"), row.seconds("normkit-torch")
        times = [_milliseconds(row.seconds(*engines)) for engines in columns.values()]
        lines.append([row.case.name, f"{peer / ours:.2f}" if peer and ours else "", *times])
    return _table(["Case", "Ratio", *columns], lines)


def notes(rows: list[Row]) -> str:
    """What was skipped, and what failed the check."""
    outcomes = [(row.case, *entry) for row in rows for entry in row.outcomes.items()]
    skips = Counter((name, found["skipped"]) for _, name, found in outcomes if "skipped" in found)
    lines = [f"- `{name}` skipped {n} of the cases: {why}." for (name, why), n in skips.items()]
    lines += [
        f"- `{name}` is wrong on {case.name}: {found['wrong']}."
        for case, name, found in outcomes
        if "wrong" in found
    ]
    return "\n".join(lines)


def _conditions(results: ResultFile) -> str:
    setup = results.setup
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    text = f"{setup['processor']}, {setup['threads']} threads, {setup['allocator']} allocator."
    if copies := [seconds for row in results.rows() if (seconds := row.seconds("copy"))]:
        text += f" A copy reads and writes {2 * COPY_BYTES / median(copies) / 1e9:.1f} GB/s in all."
    return f"{text}\n{versions}."


def _draw_chart(rows: list[Row], path: Path) -> None:
    shown = [
        (target, list(ratios.values()))
        for target in TARGETS
        if target.peers not in [("floor",), ("normkit-rust-1",), 1e-6]
        and (ratios := target.ratios(rows))
    ]
    figure = Figure(figsize=(9, 1.5 + 0.5 * len(shown)), layout="constrained")
    axes, jitter = figure.subplots(), np.random.default_rng(0)
    for line, (_, ratios) in enumerate(shown):
        mean = geometric_mean(ratios)
        heights = line + jitter.uniform(-0.16, 0.16, len(ratios))
        axes.scatter(ratios, heights, s=14, alpha=0.45, color="tab:blue", linewidths=0)
        axes.plot([mean, mean], [line - 0.24, line + 0.24], color="black")
        axes.text(mean, line - 0.28, f"{mean:.1f}x", ha="center", fontweight="bold")
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(shown)), [target.title for target, _ in shown])
    axes.set_ylim(len(shown) - 0.5, -0.7)
    axes.set_xlabel("normkit's speed over the fastest peer (dots: cases; bars: geometric means)")
    axes.spines[["top", "right"]].set_visible(False)
    # Without a date and random ids, the same results give the same file.
    with rc_context({"svg.hashsalt": "normkit", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def write(results: ResultFile) -> Path:
    """Writes the page and its chart beside the raw results, and returns the page's path."""
    rows, page, chart = results.rows(), *map(results.path.with_suffix, [".md", ".svg"])
    _draw_chart(rows, chart)
    sections = [
        "# Benchmark results",
        f"Written by `python -m benchmarks` from [{results.path.name}]({results.path.name}).\n"
        + _conditions(results),
        f"![Speed ratios]({chart.name})",
        "## Targets",
        summary_table(rows),
        "## Lowest ratios",
        worst_table(rows, 20),
        "## Cases",
        "Times are medians in milliseconds. The ratio is that of the fastest of eager,\n"
        "`torch.compile`, ONNX Runtime and Paddle to normkit from PyTorch.",
        case_table(rows),
        notes(rows),
    ]
    page.write_text("\n\n".join(filter(None, sections)) + "\n")
    return page
