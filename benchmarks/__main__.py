"""Runs the chosen suites, each in its own process, and prints one Markdown table."""

import argparse
import importlib
import pkgutil
import tempfile
from pathlib import Path

from benchmarks import suites
from benchmarks.measuring import in_fresh_process
from harness.environment import isolate


def print_suite(name):
    suite = importlib.import_module(f"{suites.__name__}.{name}")
    with tempfile.TemporaryDirectory(prefix="tensorquay-bench-") as scratch:
        for comparison in suite.run(Path(scratch)):
            print("|", " | ".join(comparison.cells()), "|", flush=True)


def main():
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(known))
    chosen = parser.parse_args().suites or known
    if unknown := set(chosen) - set(known):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    isolate()
    print("| Job | tensorquay | Beside | Its figure | Ratio | Target |")
    print("|---|--:|---|--:|--:|---|", flush=True)
    for name in chosen:
        in_fresh_process(importlib.import_module("benchmarks.__main__").print_suite, name)


if __name__ == "__main__":
    main()
