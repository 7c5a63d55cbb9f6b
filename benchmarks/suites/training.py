"""A training checkpoint, GPT-2 with Adam's state, beside torch.distributed.checkpoint."""

import itertools
import mmap
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorquay as tq
from benchmarks.measuring import Comparison, race
from benchmarks.models import gpt2
from tensorquay.threads import cpu_count

PEER = "torch.distributed.checkpoint"


def run(scratch):
    warnings.filterwarnings("ignore", "torch.distributed is")
    state = training_state()
    yield from stalls(scratch / "stalls", state)
    yield from saves(scratch / "saves", state)
    yield from restores(scratch / "restores", state)


def training_state():
    """The model and the optimizer after one step: about 1.6 GB."""
    weights = {name: torch.from_numpy(array) for name, array in gpt2().items()}
    # The causal masks are buffers, so Adam keeps nothing for them.
    parameters = [tensor for name, tensor in weights.items() if not name.endswith(".attn.bias")]
    optimizer = torch.optim.Adam(parameters)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": weights, "optimizer": optimizer.state_dict()}


def tensors_of(state):
    moments = state["optimizer"]["state"].values()
    return [*state["model"].values(), *(tensor for slot in moments for tensor in slot.values())]


def emptied(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    os.sync()  # so that nobody pays for the last contender's writes or deletions


def stalls(directory, state):
    """How long the loop waits. Everyone may reuse staging memory, and the plain copy does too."""
    tensors = tensors_of(state)
    copies = [torch.empty_like(tensor) for tensor in tensors]
    steps, futures = itertools.count(), []
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )

    def theirs(**options):
        writer = dcp.FileSystemWriter(directory / "dcp", thread_count=cpu_count(), sync_files=False)
        futures.append(dcp.async_save(state, storage_writer=writer, **options))

    with tq.CheckpointManager(directory / "run", durable=False) as manager:

        def settle():
            manager.wait()
            while futures:
                futures.pop().result()
            emptied(directory)

        times = race(
            {
                "ours": lambda: manager.save(next(steps), state, background=True),
                "copy": lambda: [a.copy_(b) for a, b in zip(copies, tensors, strict=True)],
                "default": theirs,
                "cached": lambda: theirs(async_stager=stager),
            },
            before=settle,
        )
        settle()
    stager.close()
    job, best = "Stall of a background save, GPT-2 + Adam", min(times["default"], times["cached"])
    yield Comparison(job, times["ours"], "copy_ into ready memory", times["copy"], at_most=1.2)
    yield Comparison(job, times["ours"], f"{PEER}.async_save", best, at_least=1)


def saves(directory, state):
    def theirs(threads):
        writer = dcp.FileSystemWriter(directory, thread_count=threads, sync_files=True)
        return lambda: dcp.save(state, storage_writer=writer)

    times = race(
        {
            "ours": lambda: tq.CheckpointManager(directory, keep_last=1).save(0, state),
            "bare": bare_writer(directory / "bare", sum(t.nbytes for t in tensors_of(state))),
            **{threads: theirs(threads) for threads in (1, cpu_count())},
        },
        before=lambda: emptied(directory),
    )
    emptied(directory)
    ours, bare = times.pop("ours"), times.pop("bare")
    job = "Durable save, GPT-2 + Adam"
    yield Comparison(job, ours, f"{PEER}, its default of one thread", times[1])
    yield Comparison(job, ours, f"{PEER}, at its best", min(times.values()), at_least=1.5)
    yield Comparison(job, ours, "bare O_DIRECT writes and fsync", bare)


def bare_writer(path, size, step=16 << 20):
    """As many bytes past the page cache, four requests at a time, with no checksums."""
    block = mmap.mmap(-1, step)  # page-aligned, as O_DIRECT needs
    block.write(os.urandom(step))

    def write():
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        try:
            os.posix_fallocate(descriptor, 0, size + step)
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda at: os.pwrite(descriptor, block, at), range(0, size, step)))
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    return write


def restores(directory, state):
    """Both fill the loop's own tensors, from the page cache. Only we verify checksums."""
    manager = tq.CheckpointManager(directory / "run")
    manager.save(0, state)
    writer = dcp.FileSystemWriter(directory / "dcp", thread_count=cpu_count())
    dcp.save(state, storage_writer=writer)
    times = race(
        {
            "ours": lambda: manager.restore(into=state),
            "theirs": lambda: dcp.load(state, checkpoint_id=directory / "dcp"),
        }
    )
    emptied(directory)
    yield Comparison("Restore, GPT-2 + Adam", times["ours"], PEER, times["theirs"], at_least=1.5)
