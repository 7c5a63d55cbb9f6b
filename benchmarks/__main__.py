"""Runs the chosen suites, or all of them, prints their rows, and puts those into the docs.

A run with fewer rounds than the standard (BENCH_ROUNDS=1) only prints.
"""

import argparse
import pkgutil
import sys
from pathlib import Path

from benchmarks import publishing, sweeps
from benchmarks.measuring import ROUNDS, STANDARD_ROUNDS
from benchmarks.running import run_suites, run_sweep
from benchmarks.suites import TITLES
from harness.environment import isolate

ROOT = Path(__file__).resolve().parent.parent


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(TITLES))
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--sweep",
        choices=[module.name for module in pkgutil.iter_modules(sweeps.__path__)],
        help="print a sweep of settings instead",
    )
    instead.add_argument(
        "--render", action="store_true", help=f"only rewrite the docs from {publishing.FIGURES}"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(TITLES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if arguments.suites and (arguments.sweep or arguments.render):
        parser.error("--sweep and --render take no suites")
    if ROUNDS < 1:
        parser.error("BENCH_ROUNDS must be at least 1")
    isolate()
    if arguments.sweep:
        run_sweep(arguments.sweep)
    elif arguments.render:
        publishing.render(ROOT)
    elif failed := measure(arguments.suites or TITLES):
        sys.exit(f"These suites failed, and keep their earlier figures: {', '.join(failed)}")


def measure(suites):
    """The suites that failed. Each of the others is recorded as soon as it ends."""
    failed = []
    for suite, results in run_suites(suites):
        if results is None:
            failed.append(suite)
        elif results and ROUNDS >= STANDARD_ROUNDS:
            publishing.record(ROOT, suite, results)
    return failed


if __name__ == "__main__":
    main()
