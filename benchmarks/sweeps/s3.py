"""Connections and part sizes for moving GPT-2 over the shaped link, beside bare transfers."""

import dataclasses
from functools import partial

import numpy as np

import tensorquay as tq
from benchmarks.bare_s3 import MIB, BareClient
from benchmarks.measuring import race
from benchmarks.models import gpt2
from harness.proxy import shaped_s3
from tensorquay.filesystems import S3FileSystem

CONNECTIONS = (8, 16, 32, 64, 128)
MEBIBYTES = (8, 16, 32)


def run(scratch):
    weights = gpt2()
    with shaped_s3(lean=True) as link:
        uri = f"{link.uri}/model.safetensors"
        tq.save(uri, weights)
        bare = BareClient(uri)
        size = bare.size(uri)
        data = np.ones(size, np.uint8).data
        jobs = {
            "load": lambda n, part: partial(tq.load, _mounted(uri, n, part)),
            "bare GETs": lambda n, part: partial(bare.download, {uri: size}, n, part),
            # An upload has half of `concurrency`.
            "save": lambda n, part: partial(tq.save, _mounted(uri, 2 * n, part), weights),
            "bare PUTs": lambda n, part: partial(bare.upload, f"{uri}.bare", data, n, part),
        }
        print("| Seconds, by connections |", " | ".join(map(str, CONNECTIONS)), "|")
        print("|---|" + "--:|" * len(CONNECTIONS))
        for name, job in jobs.items():
            for part in MEBIBYTES:
                row = {n: job(n, part * MIB) for n in CONNECTIONS}
                times = race(row, before=link.tidy, memory=2 * size)
                cells = " | ".join(f"{seconds:.2f}" for seconds in times.values())
                print(f"| {name}, {part} MiB | {cells} |", flush=True)


def _mounted(uri, concurrency, part_size):
    """`uri` under a scheme whose filesystem has these settings."""
    filesystem = S3FileSystem(concurrency=concurrency, part_size=part_size)
    filesystem.capabilities = dataclasses.replace(filesystem.capabilities, request_size=part_size)
    scheme = f"s3-{concurrency}-{part_size}"
    tq.register_filesystem(scheme, filesystem, replace=True)
    return scheme + uri.removeprefix("s3")
