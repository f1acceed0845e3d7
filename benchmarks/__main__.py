"""Times normkit beside its peers and the memory floor. See benchmarks/README.md."""

import argparse
import os
import re
import secrets
from pathlib import Path

from . import environment, report
from .cases import CASES, Case, quick, sweep
from .results import ResultFile
from .targets import Target


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, found {text}")
    return int(text)


def _size(text: str) -> float:
    if not 1e3 <= float(text) <= 1e8:
        raise argparse.ArgumentTypeError(f"expected 1e3 to 1e8, found {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", type=re.compile, help="patterns that a case's name must all contain")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--quick", action="store_true", help="the smallest f32 case of each operation")
    form("--sweep", type=_positive, metavar="COUNT", help="random cases instead of the fixed ones")
    add("--seed", type=int, help="of the sweep (default: a fresh one)")
    add("--largest", type=_size, default=1e8, metavar="ELEMENTS", help="of the sweep's cases")
    add("--worst", type=_positive, metavar="COUNT", help="the cases that did worst beside eager")
    add("--engines", default=".*", metavar="PATTERN", help="such as 'normkit.*|eager'")
    add("--threads", type=_positive, default=len(os.sched_getaffinity(0)))
    add("--allocator", choices=["warm", "default"], default="warm")
    add("--output", type=Path, metavar="JSON", help="results to create, or to add to")
    add("--resume", action="store_true", help="time only what the results lack")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--list", action="store_true", help="only print the cases' names")
    action("--compile", action="store_true", help="only fill torch.compile's cache")
    action("--report", action="store_true", help="only write the tables and the chart")
    return parser


def _choose(options: argparse.Namespace) -> tuple[list[Case], Path]:
    """The cases and their results' path. Only the full suite's results belong to the repository."""
    suffix = "" if options.allocator == "warm" else "-default-allocator"
    if options.sweep:
        seed = secrets.randbelow(10**6) if options.seed is None else options.seed
        print(f"Sweep with --seed {seed}")
        cases, path = (
            sweep(seed, options.sweep, options.largest),
            environment.CACHE / f"results/sweep-{seed}",
        )
    elif options.quick:
        cases, path = CASES, environment.CACHE / "results/quick"
    else:
        cases, path = CASES, environment.ROOT / "benchmarks/results/cpu"
    cases = [case for case in cases if all(part.search(case.name) for part in options.filters)]
    if not cases:
        raise SystemExit("no case matches the filters; --list without them shows the names")
    return quick(cases) if options.quick else cases, options.output or Path(f"{path}{suffix}.json")


def _worst(cases: list[Case], path: Path, count: int) -> tuple[list[Case], Path]:
    """They get their own results, since a second try of the worst alone would flatter a run."""
    results = ResultFile(path)
    if not results.setup:
        raise SystemExit(f"--worst: expected results in {path}, found none")
    ratios = Target("", lambda row: row.case in cases, "normkit-torch", ("eager",)).ratios(
        results.rows()
    )
    return sorted(ratios, key=ratios.__getitem__)[:count], path.with_stem(f"{path.stem}-worst")


def main() -> None:
    options = _parser().parse_args()
    environment.enter(options.threads, options.allocator == "warm")
    cases, path = _choose(options)
    if options.worst:
        cases, path = _worst(cases, path, options.worst)
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return

    results = ResultFile(path)
    if not options.report:
        from . import suite  # Importing the engines takes seconds.

        if options.compile:
            suite.compile_cases(cases)
            return
        engines = suite.select_engines(options.engines)
        results.continue_with(suite.describe_setup(options.allocator))
        suite.run(cases, engines, results, options.resume)
    elif not results.setup:
        raise SystemExit(f"--report: expected results in {path}, found none")

    rows = [row for row in results.rows() if row.case in cases]
    details = report.worst_table(rows, 30) if options.sweep else report.case_table(rows)
    print(details, report.summary_table(rows), report.notes(rows), sep="\n\n")
    print(f"\nWrote {report.write(results)}")
    outcomes = [entry for row in rows for entry in row.outcomes.items()]
    if any(name.startswith("normkit") and "wrong" in found for name, found in outcomes):
        raise SystemExit("normkit gave a wrong result")


if __name__ == "__main__":
    main()
