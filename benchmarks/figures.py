"""The published figures: one JSON file, from which the table, the chart and the headline come."""

import dataclasses
import json
from dataclasses import dataclass

from benchmarks.results import Result
from benchmarks.suites import TITLES

_DIGITS = 6  # far more than a timing has, and enough that a count just over its limit stays so


@dataclass(frozen=True)
class Run:
    """One suite's results. Suites may come from different machines, as the GPU's is likely to."""

    hardware: str
    software: str
    results: list[Result]


def read(path):
    """The run of each suite that has one, in the table's order."""
    stored = json.loads(path.read_text(encoding="utf-8"))
    return {
        suite: Run(**run | {"results": [Result(**result) for result in run["results"]]})
        for suite in TITLES
        if (run := stored.get(suite))
    }


def write(path, runs):
    stored = {suite: _plain(runs[suite]) for suite in TITLES if suite in runs}
    path.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _plain(value):
    if dataclasses.is_dataclass(value):
        fields = [(each, getattr(value, each.name)) for each in dataclasses.fields(value)]
        return {each.name: _plain(item) for each, item in fields if item not in (each.default, {})}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int) else float(f"{value:.{_DIGITS}g}")
