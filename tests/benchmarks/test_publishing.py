"""The docs show the recorded figures, and show losses as plainly as wins."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks import chart, figures, machine, publishing, running, tables
from benchmarks.results import Result

ROOT = Path(__file__).parents[2]
WIN = Result("Load", 0.1, {"slow": 0.9, "fast": 0.25}, {"raw": 0.08}, faster=2, headline="Big load")
LOSS = Result("Save", 2.0, {"peer": 1.0}, {"raw": 0.5}, faster=1, within=5)


def test_the_pages_match_the_recorded_figures():
    for path, text in publishing.pages(ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run python -m benchmarks --render"


def test_the_chart_matches_the_recorded_figures():
    expected = []
    for label, bars in chart.lines(figures.read(ROOT / publishing.FIGURES)):
        expected += [label, *(bar.label for bar in bars if bar)]
    groups = ElementTree.parse(ROOT / publishing.CHART).iterfind(".//{*}g[@id]/{*}text/..")
    drawn = {group.get("id"): group.findtext("{*}text") for group in groups}
    assert [drawn[f"row-{n}"] for n in range(len(expected))] == expected
    assert f"row-{len(expected)}" not in drawn


def test_a_row_names_the_best_peer():
    assert tables.row(WIN) == (
        "| Load | 100 ms | fast: 250 ms | 2.50x | raw: 80 ms | 1.25x | ≥ 2x peer: met |"
    )


def test_a_miss_is_bold_in_the_ratio_that_caused_it():
    assert tables.row(LOSS) == (
        "| Save | 2 s | peer: 1 s | **0.50x** | raw: 500 ms | 4.00x "
        "| **≥ 1x peer, ≤ 5x limit: missed** |"
    )


def test_a_loss_is_bold_without_a_target():
    assert "**0.50x**" in tables.row(Result("Save", 2.0, {"peer": 1.0}))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on a copy of the pages, with suites that give the results passed to it."""
    for name in ("README.md", "docs/performance.md", publishing.FIGURES):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    figures.write(tmp_path / publishing.FIGURES, {})
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(command, "isolate", lambda: None)
    monkeypatch.setattr(chart, "draw", lambda runs, path: None)  # it needs matplotlib

    def run(rounds=5, on="a laptop", **suites):
        def run_suite(function, name, scratch):
            if isinstance(suites[name], Exception):
                raise suites[name]
            return suites[name]

        monkeypatch.setattr(running, "in_fresh_process", run_suite)
        monkeypatch.setattr(machine, "hardware", lambda: on)
        monkeypatch.setattr(machine, "software", lambda: "Python 3")
        monkeypatch.setattr(command, "ROUNDS", rounds)
        monkeypatch.setattr(sys, "argv", ["benchmarks", *suites])
        command.main()

    return run


def recorded(root):
    return {suite: run.results for suite, run in figures.read(root / publishing.FIGURES).items()}


def test_a_run_of_one_suite_replaces_only_its_rows(bench, tmp_path):
    bench(local=[WIN], s3=[WIN])
    bench(s3=[LOSS], on="a server")
    assert recorded(tmp_path) == {"local": [WIN], "s3": [LOSS]}
    page = (tmp_path / "docs/performance.md").read_text(encoding="utf-8")
    assert page.count(tables.row(WIN)) == page.count(tables.row(LOSS)) == 1
    assert "**Hardware of `local`:** a laptop.\n- **Hardware of `s3`:** a server." in page
    assert "| Big load | 100 ms |" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_a_short_run_only_prints(bench, tmp_path):
    bench(rounds=3, local=[WIN])
    assert recorded(tmp_path) == {}


def test_a_failing_suite_loses_nothing_and_fails_the_run(bench, tmp_path):
    bench(local=[WIN])
    with pytest.raises(SystemExit, match="failed.*: local$"):
        bench(local=RuntimeError("broken"), s3=[LOSS])
    assert recorded(tmp_path) == {"local": [WIN], "s3": [LOSS]}


def test_a_suite_that_cannot_run_is_shown_as_not_measured(bench, tmp_path):
    bench(local=[WIN], gpu=[])
    page = (tmp_path / "docs/performance.md").read_text(encoding="utf-8")
    assert "(`gpu`) | not measured |" in page
