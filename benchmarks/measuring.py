"""How everything is measured: side by side, interleaved, by medians."""

import ctypes
import gc
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))
_LEVELLED_BYTES = 2 << 30  # more than most jobs and their page cache take


@dataclass(frozen=True)
class Comparison:
    """One row of the results. Both figures are costs, so less is better.

    With `at_least`, the ratio is how many times faster we are: ``theirs / ours``. With `at_most`,
    it is our cost over the reference's: ``ours / theirs``. With neither, it is the first.
    """

    job: str
    ours: float
    peer: str
    theirs: float
    unit: str = "s"
    at_least: float | None = None
    at_most: float | None = None

    def cells(self):
        if self.at_most is not None:
            ratio = self.ours / self.theirs
            shown = f"{ratio:.2f}x the cost"
            target = f"<= {self.at_most:g}x: {'met' if ratio <= self.at_most else 'MISSED'}"
        else:
            ratio = self.theirs / self.ours
            shown, target = f"{ratio:.2f}x as fast", ""
            if self.at_least is not None:
                target = f">= {self.at_least:g}x: {'met' if ratio >= self.at_least else 'MISSED'}"
        ours, theirs = (f"{float(f'{x:.3g}'):g} {self.unit}" for x in (self.ours, self.theirs))
        return self.job, ours, self.peer, theirs, shown, target


def race(contenders, *, before=None, rounds=ROUNDS):
    """Median seconds for each named function, taking turns, after a round of warming up.

    `before` runs ahead of every call. Neither it nor freeing the result is timed.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            if before:
                before()
            _level_memory()
            start = time.perf_counter()
            result = contender()
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def _level_memory():
    """Gives every contender the memory of a new process, whatever ran before it.

    Memory that the allocator kept would spare one its page faults. Memory that a hypervisor took
    back would cost another several times as much as usual, so that is touched first.
    """
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    np.ones(_LEVELLED_BYTES, np.uint8)


def in_fresh_process(function, *args):
    """The result of a module-level function, run in a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_growth(prepare, *args):
    """Bytes by which a job raises a fresh process's peak resident memory.

    ``prepare(*args)`` does the imports and the set-up, and returns the job.
    """
    return in_fresh_process(_peak_growth, prepare, args)


def _peak_growth(prepare, args):
    job = prepare(*args)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = _status("VmRSS")
    job()
    return _status("VmHWM") - start


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
