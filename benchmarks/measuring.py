"""How everything is measured: side by side, interleaved, by medians."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

STANDARD_ROUNDS = 5
ROUNDS = int(os.environ.get("BENCH_ROUNDS", STANDARD_ROUNDS))
LONG_ROUNDS = 3  # for races whose rounds are long
_LONG_SECONDS = 9  # what those rounds must have taken, with their preparation, to count as long
_CLOSE = 1.2  # one timing cannot tell settings apart that are nearer than this
_SHORT = 0.5  # seconds; longer calls average more of their own noise
_EVICTIONS = 20  # readahead that is still in flight brings pages in after the first
_LEVELLED_BYTES = 2 << 30  # more than most jobs and their page cache take


def race(contenders, *, before=None, rounds=ROUNDS, memory=_LEVELLED_BYTES):
    """Median seconds for each named function, taking turns, after a round of warming up.

    A contender may be a list of functions, its settings, of which the fastest counts. The warm-up
    round picks it, so only the first setting may have a cost that later calls are spared.

    `before` runs ahead of every call. Neither it nor freeing the result is timed. `memory` is the
    most bytes that a call allocates, page cache included.
    """

    def measure(contender):
        if before:
            before()
        level_memory(memory)
        start = time.perf_counter()
        result = contender()
        seconds = time.perf_counter() - start
        del result
        return seconds

    return take_turns(contenders, measure, rounds)


def take_turns(contenders, measure, rounds=ROUNDS):
    """As `race`, by ``measure(function)``, which returns the seconds.

    Up to `LONG_ROUNDS` rounds, its answers alone decide what is called next.
    """
    entries = [
        (name, setting, [])
        for name, settings in contenders.items()
        for setting in _warm_up(settings if isinstance(settings, list) else [settings], measure)
    ]
    start = time.monotonic()
    for done in range(1, rounds + 1):
        for _, setting, samples in entries:
            samples.append(measure(setting))
        long = time.monotonic() - start > _LONG_SECONDS
        if long and done == LONG_ROUNDS and rounds <= STANDARD_ROUNDS:
            break
    return {
        name: min(statistics.median(samples) for owner, _, samples in entries if owner == name)
        for name in contenders
    }


def _warm_up(settings, measure):
    """The fastest setting, and the next if both are so short that noise could have swapped them."""
    times = [measure(setting) for setting in settings]
    if times[0] > min(times):
        times[0] = measure(settings[0])  # it may have paid for imports and connections
    best, *others = sorted(range(len(settings)), key=times.__getitem__)
    close = [index for index in others[:1] if times[index] < min(_CLOSE * times[best], _SHORT)]
    return [settings[index] for index in (best, *close)]


def level_memory(size):
    """Gives every contender the memory of a new process, whatever ran before it.

    Memory that the allocator kept would spare one its page faults. Memory that a hypervisor took
    back would cost another several times as much as usual, so `size` bytes are touched first.
    """
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    np.empty(size, np.uint8)[:: mmap.PAGESIZE] = 1


def evict(*paths):
    """Drops files, or trees of them, from the page cache. Raises if any page stays."""
    os.sync()  # only clean pages can go
    for path in files_under(*paths):
        for _ in range(_EVICTIONS):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if not (pages := cached_pages(path)):
                break
            time.sleep(0.05)
        else:
            raise RuntimeError(
                f"{pages} pages of {path} stay in the page cache: it is still mapped, or its "
                "filesystem is in memory (point TMPDIR at a disk)"
            )


def files_under(*paths):
    """The given files, and every file in the given directories."""
    found = []
    for path in map(Path, paths):
        found += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return found


def cached_pages(path):
    if not os.path.getsize(path):
        return 0
    mapped = np.memmap(path, mode="r")
    resident = np.empty(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), resident.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed", str(path))
    return np.count_nonzero(resident & 1)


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
