"""The raw results: a JSON file that later runs add to."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from .cases import COPY_BYTES, Case


@dataclass(frozen=True)
class Row:
    """One case, and what each engine did on it."""

    case: Case
    outcomes: dict[str, dict]
    tensors: int
    """The fewest that must pass through memory."""

    def seconds(self, *engines: str) -> float | None:
        """The time of the fastest of `engines` that ran. `floor` counts as an engine."""
        times = {name: outcome.get("seconds") for name, outcome in self.outcomes.items()}
        if copy := times.get("copy"):
            times["floor"] = copy * self.tensors * self.case.bytes / (2 * COPY_BYTES)
        return min(filter(None, map(times.get, engines)), default=None)


class ResultFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        content = json.loads(path.read_text()) if path.exists() else {"setup": {}, "cases": []}
        self.setup: dict = content["setup"]
        self._outcomes: dict[Case, dict[str, dict]] = {
            Case(**entry["case"] | {"shape": tuple(entry["case"]["shape"])}): entry["engines"]
            for entry in content["cases"]
        }

    def continue_with(self, setup: dict) -> None:
        """Refuses to mix times that were measured in different conditions."""
        changes = [
            f"{key} is {value} here and {self.setup[key]} there"
            for key, value in setup.items()
            if self.setup.get(key, value) != value
        ]
        if changes:
            raise SystemExit(
                f"cannot add to {self.path}: {'; '.join(changes)}. Use another --output."
            )
        self.setup |= setup

    def missing(self, case: Case, engines: list[str]) -> list[str]:
        return [name for name in engines if name not in self._outcomes.get(case, {})]

    def add(self, case: Case, outcomes: dict[str, dict]) -> None:
        """Saves at once, so that an interrupted run loses only the case in hand."""
        self._outcomes.setdefault(case, {}).update(outcomes)
        entries = ",\n".join(
            json.dumps({"case": asdict(case), "engines": outcomes})
            for case, outcomes in self._outcomes.items()
        )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".tmp")
        draft.write_text(f'{{"setup": {json.dumps(self.setup)}, "cases": [\n{entries}\n]}}\n')
        draft.replace(self.path)

    def rows(self) -> list[Row]:
        cache_bytes = self.setup["cache_bytes"] // self.setup["threads"]
        return [
            Row(case, outcomes, case.fewest_tensors(cache_bytes))
            for case, outcomes in self._outcomes.items()
        ]
