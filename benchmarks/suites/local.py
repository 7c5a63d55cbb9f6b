"""Saving and loading safetensors on local disk, with a warm page cache."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensorquay as tq
from benchmarks.measuring import Comparison, peak_growth, race
from benchmarks.models import gpt2
from tensorquay.threads import cpu_count


def run(scratch):
    model = gpt2()
    size = sum(array.nbytes for array in model.values())
    yield from loads(scratch, "GPT-2", model, at_least=1.7, limit=True)
    yield from saves(scratch, "GPT-2", model, at_least=0.8, limit=True)
    del model
    path = scratch / "ours.safetensors"
    for job, prepare, target in (("load", loading, 1.05), ("save", saving, 0.05)):
        peak = peak_growth(prepare, path) / 1e6
        yield Comparison(
            f"GPT-2 {job}, peak memory", peak, "tensor bytes", size / 1e6, "MB", at_most=target
        )
    rng = np.random.default_rng(0)
    small = {f"layer.{n}.weight": rng.random(1024, np.float32) for n in range(10_000)}
    yield from loads(scratch, "10,000 small tensors", small, at_least=1)
    yield from saves(scratch, "10,000 small tensors", small, at_least=1)


def loads(scratch, what, model, at_least, limit=False):
    import safetensors.numpy
    import safetensors.torch

    ours, theirs = scratch / "ours.safetensors", scratch / "theirs.safetensors"
    tq.save(ours, model)
    safetensors.numpy.save_file(model, theirs)
    os.sync()
    peers = {
        "safetensors, NumPy": lambda: safetensors.numpy.load_file(theirs),
        "safetensors, NumPy, pread": lambda: safetensors.numpy.load_file(theirs, backend="pread"),
        "safetensors, torch, pread": lambda: safetensors.torch.load_file(theirs, backend="pread"),
        "safetensors, torch, cloned": lambda: {
            name: tensor.clone() for name, tensor in safetensors.torch.load_file(theirs).items()
        },
    }
    raw = {"raw": lambda: raw_read(ours)} if limit else {}
    times = race({"ours": lambda: tq.load(ours), **peers, **raw})
    best = min(peers, key=times.get)
    yield Comparison(f"{what} load", times["ours"], best, times[best], at_least=at_least)
    if limit:
        yield Comparison(
            f"{what} load", times["ours"], "raw parallel read", times["raw"], at_most=1.15
        )


def saves(scratch, what, model, at_least, limit=False):
    import safetensors.numpy
    import safetensors.torch
    import torch

    path = scratch / "saved.safetensors"
    tensors = {name: torch.from_numpy(array) for name, array in model.items()}

    def clear():
        path.unlink(missing_ok=True)
        os.sync()

    peers = {
        "safetensors, NumPy": lambda: safetensors.numpy.save_file(model, path),
        "safetensors, torch": lambda: safetensors.torch.save_file(tensors, path),
    }
    times = race({"ours": lambda: tq.save(path, model, durable=False), **peers}, before=clear)
    best = min(peers, key=times.get)
    yield Comparison(
        f"{what} save, not durable", times["ours"], best, times[best], at_least=at_least
    )
    if limit:
        contenders = {"ours": lambda: tq.save(path, model), "raw": lambda: raw_write(path, model)}
        times = race(contenders, before=clear)
        yield Comparison(f"{what} save, durable", times["ours"], "write and fsync", times["raw"])
    clear()


def raw_read(path, step=8 << 20):
    """The limit: the file into one fresh array, a thread a core, with nothing parsed or checked."""
    padded = np.empty(path.stat().st_size + 4096, np.uint8)
    skip = -padded.ctypes.data % 4096  # some CPUs copy slowly to just past a page boundary
    data = padded[skip : skip - 4096]
    with open(path, "rb") as file, ThreadPoolExecutor(cpu_count()) as pool:
        read = lambda at: os.preadv(file.fileno(), [data[at : at + step]], at)  # noqa: E731
        assert sum(pool.map(read, range(0, len(data), step))) == len(data)
    return data


def raw_write(path, model):
    with open(path, "wb") as file:
        for array in model.values():
            file.write(array)
        file.flush()
        os.fsync(file.fileno())


def loading(path):
    load = tq.load
    return lambda: load(path)


def saving(path):
    save, model = tq.save, tq.load(path)
    return lambda: save(path, model)
