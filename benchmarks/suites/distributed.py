"""GPT-2 sharded over ranks on gloo, as FSDP2 shards it, beside torch.distributed.checkpoint.

Each figure runs from a barrier to a barrier. Only tensorquay computes and verifies checksums.
"""

import itertools
import os
import shutil
import statistics
import time
import warnings
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorquay as tq
from benchmarks.measuring import ROUNDS, Comparison, race
from benchmarks.models import gpt2
from harness.gloo import launch
from harness.proxy import shaped_s3

PEER = "torch.distributed.checkpoint"
RANKS = 2


def run(scratch):
    weights = gpt2()
    yield from comparisons("disk", PEER, on_disk, weights, scratch)
    with shaped_s3() as link:
        yield from comparisons("S3", f"{PEER} with s3fs", on_s3, weights, link.uri)


def comparisons(where, peer, program, *arguments):
    for job, times in launch(RANKS, program, *arguments)[0].items():
        ours = times.pop("ours")
        job = f"{job}: GPT-2 on {RANKS} ranks, {where}"
        if bare := times.pop("bare", None):
            yield Comparison(job, ours, "the disk: bare writes and fsync", bare)
        yield Comparison(job, ours, f"{peer}, at its best", min(times.values()), at_least=1.5)


def on_disk(rank, weights, scratch):
    state = sharded(weights)
    ours, theirs = scratch / "ours", scratch / "theirs"

    def empty():
        if rank == 0:
            for directory in (ours, theirs):
                shutil.rmtree(directory, ignore_errors=True)
            ours.mkdir()
            os.sync()  # so that nobody pays for the last contender's writes or deletions

    def savers(durable):
        def peer(threads):
            writer = dcp.FileSystemWriter(theirs, thread_count=threads, sync_files=durable)
            dcp.save(state, storage_writer=writer)

        return {
            "ours": lambda: tq.CheckpointManager(ours, durable=durable).save(0, state),
            **{threads: partial(peer, threads) for threads in (1, 2)},
        }

    def bare():
        with open(ours / str(rank), "wb", buffering=0) as file:
            for tensor in state.values():
                file.write(tensor.to_local().numpy())
            os.fsync(file.fileno())

    results = {
        "Durable save": race_together({"bare": bare, **savers(True)}, before=empty),
        "Save with no fsync": race_together(savers(False), before=empty),
    }
    savers(False)["ours"]()  # beside the peer's last
    for job, axis in (("Restore", 0), ("Restore into another layout", -1)):
        into = sharded(weights, axis)
        restorers = {
            "ours": lambda into=into: tq.CheckpointManager(ours).restore(into=into),
            "theirs": lambda into=into: dcp.load(into, checkpoint_id=theirs),
        }
        require_restored(restorers, into, sharded(weights, axis))
        results[job] = race_together(restorers)
    return results


def on_s3(rank, weights, uri):
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    state, steps = sharded(weights), itertools.count()
    ours, theirs = f"{uri}/ours", f"{uri}/theirs"
    storage = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "default_block_size": 16 << 20}

    def save():  # each of its threads writes a file of its own, over its own connection
        dcp.save(state, storage_writer=FsspecWriter(theirs, thread_count=8, **storage))

    def load(cache):
        return lambda: dcp.load(
            state, storage_reader=FsspecReader(theirs, default_cache_type=cache, **storage)
        )

    run = tq.CheckpointManager(ours, keep_last=1)
    saves = race_together({"ours": lambda: run.save(next(steps), state), "theirs": save})
    # Fetching each file whole serves the peer over twice as fast as s3fs's default readahead.
    restorers = {"ours": lambda: run.restore(into=state), "theirs": load("all")}
    require_restored(restorers, state, sharded(weights))
    return {"Save": saves, "Restore": race_together(restorers)}


def sharded(weights, axis=0):
    mesh = init_device_mesh("cpu", (RANKS,))
    return {
        name: distribute_tensor(torch.from_numpy(array), mesh, [Shard(axis)], src_data_rank=None)
        for name, array in weights.items()
    }


def require_restored(restorers, tensors, expected):
    for name, restore in restorers.items():
        for tensor in tensors.values():
            tensor.to_local().zero_()
        restore()
        if not all(torch.equal(t.to_local(), expected[n].to_local()) for n, t in tensors.items()):
            raise RuntimeError(f"{name} restored the wrong values")


def race_together(contenders, before=None):
    """As `race`, timing the slowest rank."""
    samples = defaultdict(list)

    def timed(name):
        dist.barrier()
        start = time.perf_counter()
        contenders[name]()
        dist.barrier()
        samples[name].append(time.perf_counter() - start)

    race({name: lambda name=name: timed(name) for name in contenders}, before=before)
    return {name: statistics.median(times[-ROUNDS:]) for name, times in samples.items()}
