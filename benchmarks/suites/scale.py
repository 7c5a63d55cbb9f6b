"""Each job at its usual size and at ten times that. The limit is ten times the first's cost.

S3's keys come from a small listing server of our own, on loopback, so that they need
no uploads. Memory is the peak's growth in a new process. Saves are durable.
"""

import itertools
import shutil
import statistics
import time
from functools import partial

import numpy as np

import tensorquay as tq
from benchmarks.measuring import level_memory, peak_growth
from benchmarks.results import Result
from harness.listing import listing_server

TOLERANCE = 1.25  # for noise, and for tables that outgrow the CPU's cache
_LONG = 2.0  # seconds; a job that takes this long averages its own noise, and is not repeated
MIB = 1 << 20
TENSORS, MEGABYTES, KEYS, STEPS = 10_000, 500, 10_000, 100


def run(scratch):
    for part in (many_tensors, a_large_file, many_keys, a_long_run):
        (directory := scratch / part.__name__).mkdir()
        yield from part(directory)
        shutil.rmtree(directory)


def many_tensors(scratch):
    for kind, name in (("file", "t.safetensors"), ("directory", "t")):
        prepare = partial(round_trip, scratch, name, 256)
        yield seconds(f"Save, open, load 100,000 tensors: {kind}", prepare, TENSORS)
        yield memory(f"Memory for 100,000 tensors: {kind}", prepare, TENSORS)


def a_large_file(scratch):
    prepare, count = partial(round_trip, scratch, "t.safetensors", 10**7), MEGABYTES // 10
    yield seconds("Save and load a 5 GB file", prepare, count, touched=10**10)
    yield memory("Memory for a 5 GB file", prepare, count)


def many_keys(scratch):
    keys = [f"{count}/part-{n:06d}.bin" for count in (KEYS, 10 * KEYS) for n in range(count)]
    for count in (KEYS, 10 * KEYS):
        (scratch / str(count)).mkdir()
    for key in keys:
        (scratch / key).touch()
    yield seconds("List and glob 100,000 files", partial(listing, scratch), KEYS)
    yield memory("Memory to list 100,000 files", partial(listing, scratch), KEYS)
    with listing_server(keys):
        yield seconds("List and glob 100,000 keys, stub S3", partial(listing, "s3://bucket"), KEYS)


def a_long_run(scratch):
    yield seconds("Save 1,000 steps of 1 MiB", partial(training, scratch), STEPS)
    yield seconds("List, rank and restore in 1,000 steps", partial(resuming, scratch), STEPS)
    yield seconds("Save once more, keeping the best 1,000", partial(continuing, scratch), STEPS)
    yield memory("Memory to resume in 1,000 steps", partial(resuming, scratch), STEPS)


def seconds(job, prepare, size, *, touched=256 * MIB):
    small, large = prepare(size), prepare(10 * size)
    small()  # imports
    return row(job, median_seconds(small, touched // 10), median_seconds(large, touched), "s")


def median_seconds(job, touched):
    samples = []
    while len(samples) < 5 and sum(samples) < _LONG:
        level_memory(touched)
        start = time.perf_counter()
        result = job()
        samples.append(time.perf_counter() - start)
        del result
    return statistics.median(samples)


def memory(job, prepare, size):
    return row(job, peak_growth(prepare, size) / MIB, peak_growth(prepare, 10 * size) / MIB, "MiB")


def row(job, small, large, unit):
    limit = {"ten times the small job": 10 * small}
    return Result(job, large, limit=limit, unit=unit, within=TOLERANCE)


def round_trip(scratch, name, size, count):
    data = np.random.default_rng(0).integers(0, 256, size + count, np.uint8)
    state = {f"layers.{n}.weight": data[n : n + size] for n in range(count)}
    path = scratch / f"{count}-{name}"

    def job():
        tq.save(path, state)
        with tq.open_tensors(path) as opened:
            shapes = [tensor.shape for tensor in opened.values()]
        loaded = tq.load(path)
        last = next(reversed(state))
        if len(shapes) != count or not np.array_equal(loaded[last], state[last]):
            raise RuntimeError(f"{path} did not return what was saved")
        return loaded

    return job


def listing(root, count):
    directory = f"{root}/{count}"
    tq.gfile.glob(f"{directory}/part-000000*")  # makes the client

    def job():
        names, matches = tq.gfile.listdir(directory), tq.gfile.glob(f"{directory}/*[0-4].bin")
        if (len(names), len(matches)) != (count, count // 2):
            raise RuntimeError(f"{directory} was listed wrongly")

    return job


def manager(scratch, count, **policy):
    return tq.CheckpointManager(scratch / str(count), metric="loss", **policy)


def save(run, step):
    run.save(step, {"w": np.full(MIB, 1, np.uint8), "step": step}, metrics={"loss": -step})


def training(scratch, count):
    attempts = itertools.count()

    def job():
        directory = scratch / str(count)
        if directory.exists():  # deleting it here would be timed
            directory.rename(scratch / f"{count}-{next(attempts)}")
        run = manager(scratch, count)
        for step in range(count):
            save(run, step)

    return job


def resuming(scratch, count):
    def job():
        run = manager(scratch, count)
        found = {run.steps()[-1], run.latest_step(), run.best_step(), run.restore()["step"]}
        if len(found) != 1:
            raise RuntimeError(f"{run} disagrees with itself about its last step")

    return job


def continuing(scratch, count):
    """A new manager's first save, which must rank every step in order to remove one."""
    steps = itertools.count(count)
    return lambda: save(manager(scratch, count, keep_last=2, keep_best=count), next(steps))
