"""Runs the chosen suites, or all of them, and prints one Markdown table."""

import argparse
import pkgutil
import sys

from benchmarks import sweeps
from benchmarks.running import run_suites, run_sweep
from benchmarks.suites import TITLES
from harness.environment import isolate


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(TITLES))
    parser.add_argument(
        "--sweep",
        choices=[module.name for module in pkgutil.iter_modules(sweeps.__path__)],
        help="print a sweep of settings instead",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(TITLES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if arguments.sweep and arguments.suites:
        parser.error("give suites or a sweep, not both")
    isolate()
    if arguments.sweep:
        run_sweep(arguments.sweep)
        return
    failed = [name for name, results in run_suites(arguments.suites or TITLES) if results is None]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
