"""Runs a suite or a sweep, in a process of its own and an empty directory."""

import importlib
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import tables
from benchmarks.measuring import in_fresh_process


def run_suites(names):
    """Prints rows as they come. Yields each suite's name and results: None if it failed."""
    print(tables.HEADER)
    for name in names:
        print(tables.heading(name), flush=True)
        start = time.monotonic()
        try:
            results = _with_scratch(_suite, name)
        except Exception:
            traceback.print_exc()
            results = None
        outcome = "FAILED" if results is None else "done" if results else "not measured"
        print(f"{name}: {outcome}, after {time.monotonic() - start:.0f} s", file=sys.stderr)
        yield name, results


def run_sweep(name):
    _with_scratch(_sweep, name)


def _with_scratch(function, name):
    # Made here, so that it is removed even if the process is killed for its memory.
    with tempfile.TemporaryDirectory(prefix="tensorquay-bench-") as scratch:
        return in_fresh_process(function, name, Path(scratch))


def _suite(name, scratch):
    results = []
    for result in importlib.import_module(f"benchmarks.suites.{name}").run(scratch):
        print(tables.row(result), flush=True)
        results.append(result)
    return results


def _sweep(name, scratch):
    importlib.import_module(f"benchmarks.sweeps.{name}").run(scratch)
