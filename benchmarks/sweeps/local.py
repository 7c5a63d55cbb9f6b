"""Threads and request sizes for loading GPT-2 from local disk."""

import dataclasses
from functools import partial

import tensorquay as tq
from benchmarks.measuring import evict, race
from benchmarks.models import gpt2

THREADS = (1, 2, 4, 8, 16, 64)
MEBIBYTES = (1, 2, 4, 8)


def run(scratch):
    path = scratch / "model.safetensors"
    tq.save(path, gpt2())
    filesystem = tq.get_filesystem(path)
    usual = filesystem.capabilities

    def load(threads, mebibytes):
        filesystem.capabilities = dataclasses.replace(
            usual, concurrency=threads, request_size=mebibytes << 20
        )
        return tq.load(path)

    loads = {(n, size): partial(load, n, size) for n in THREADS for size in MEBIBYTES}
    print("| Seconds |", " | ".join(f"{size} MiB" for size in MEBIBYTES), "|")
    print("|---|" + "--:|" * len(MEBIBYTES))
    for cache, before in (("warm", None), ("cold", partial(evict, path))):
        times = race(loads, before=before, memory=2 * path.stat().st_size)
        for n in THREADS:
            cells = " | ".join(f"{times[n, size]:.3f}" for size in MEBIBYTES)
            print(f"| {n} threads, {cache} | {cells} |", flush=True)
