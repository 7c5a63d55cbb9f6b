"""What a save costs as the job grows. Its ranks are threads, and a thousand take a while."""

import numpy as np

import tensorquay as tq
from harness.ranks import Job, shard

RECORD = "model.safetensors.index.json"
RNG = np.arange(7, dtype=np.float32)


def costs(filesystem, uri, size):
    """Of a save by `size` ranks, and of one rank's restore."""
    rows, job = np.zeros((size, 2), np.float32), Job(size)

    def state(ranks):
        sharded = {f"w{n}": shard(rows, ranks.rank, size) for n in range(8)}
        return {**sharded, **{f"step{n}": np.ones(()) for n in range(8)}, "rng": tq.PerRank(RNG)}

    def save(ranks):
        tq.CheckpointManager(uri, collective=ranks, timeout=120, keep_last=1).save(1, state(ranks))

    filesystem.reset()
    job.run(save)
    saving = len(filesystem.calls)
    record = tq.get_filesystem(uri).stat(f"{uri}/step-000000001/{RECORD}").size
    filesystem.reset()
    last = job.ranks[-1]
    into = {**state(last), "rng": tq.PerRank(0 * RNG)}
    tq.CheckpointManager(uri, collective=last).restore(1, into=into)
    return np.array([saving, record, *job.traffic.values()]), filesystem.count("open_read")


def test_requests_messages_and_the_record_grow_linearly_to_1024_ranks(mount):
    filesystem = tq.testing.FaultyFileSystem(tq.filesystems.MemoryFileSystem())
    uri = f"{mount(filesystem)}run"
    (few, _), (many, opened) = (costs(filesystem, f"{uri}/{size}", size) for size in (64, 1024))
    assert (many < 1.1 * (1024 / 64) * few).all()
    assert many[1] < 300 * 1024
    assert opened == 3  # the record, the rank's own shard, and the one with what is replicated
