"""A tf.data pipeline over the shaped link (30 ms a request, 80 MB/s a connection), and on disk.

The files on disk are in the page cache, so that row is a ceiling rather than a rival.
"""

import numpy as np

import tensorquay as tq
from benchmarks.measuring import Comparison, race
from harness.proxy import shaped_s3
from tensorquay.integrations.tensorflow import register
from tensorquay.testing.s3 import pointed_at

SHARDS = 8
RECORDS = 256
RECORD_SIZE = 128 << 10  # about one ImageNet image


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
        if (
            sum(batch.sum() for batch in sizes.as_numpy_iterator())
            != SHARDS * RECORDS * RECORD_SIZE
        ):
            raise AssertionError(f"records are missing from {root}")

    with shaped_s3() as link:
        with pointed_at(link.direct_url):
            for name in names:
                tq.gfile.copy(scratch / name, f"{link.uri}/{name}")
        for readers, how in ((SHARDS, f"{SHARDS} files at once"), (None, "one file at a time")):
            times = race(
                {
                    "ours": lambda readers=readers: epoch(link.uri, readers),
                    "disk": lambda readers=readers: epoch(scratch, readers),
                },
                before=tq.cache.clear,
            )
            job = f"tf.data, {SHARDS * RECORDS * RECORD_SIZE >> 20} MiB from S3, {how}"
            yield Comparison(job, times["ours"], "the same files on disk", times["disk"])
