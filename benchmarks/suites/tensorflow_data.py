"""A tf.data pipeline over the shaped link (30 ms a request, 80 MB/s a connection), and on disk.

Its peer is the same pipeline on local files, which are in the page cache.
"""

from functools import partial

import numpy as np

import tensorquay as tq
from benchmarks.bare_s3 import bare_gets
from benchmarks.measuring import race
from benchmarks.results import Result
from harness.proxy import shaped_s3
from tensorquay.integrations.tensorflow import register
from tensorquay.testing.s3 import pointed_at

SHARDS = 8
RECORDS = 256
RECORD_SIZE = 128 << 10  # about one ImageNet image
SIZE = SHARDS * RECORDS * RECORD_SIZE


def run(scratch):
    import tensorflow as tf

    register("s3")
    names = [f"train-{shard}.tfrecord" for shard in range(SHARDS)]
    random = np.random.default_rng(0)
    for name in names:
        with tf.io.TFRecordWriter(str(scratch / name)) as writer:
            for _ in range(RECORDS):
                writer.write(random.bytes(RECORD_SIZE))

    def epoch(root, readers):
        records = tf.data.TFRecordDataset(
            [f"{root}/{n}" for n in names], num_parallel_reads=readers
        )
        sizes = records.map(tf.strings.length).batch(64).prefetch(2)
        if sum(batch.sum() for batch in sizes.as_numpy_iterator()) != SIZE:
            raise AssertionError(f"records are missing from {root}")

    with shaped_s3(lean=True) as link:
        with pointed_at(link.direct_url):
            for name in names:
                tq.gfile.copy(scratch / name, f"{link.uri}/{name}")
        gets = bare_gets(*(f"{link.uri}/{name}" for name in names))
        for readers, how in ((SHARDS, f"{SHARDS} files at once"), (None, "file by file")):
            contenders = {
                "ours": partial(epoch, link.uri, readers),
                "local files": partial(epoch, scratch, readers),
                "bare GETs": gets,
            }
            times = race(contenders, before=tq.cache.clear, memory=2 * SIZE)
            ours, peers = times.pop("ours"), {"local files": times.pop("local files")}
            yield Result(f"Read {SIZE >> 20} MiB from S3, {how}", ours, peers, times)
