"""Two processes of jax.distributed, against MinIO."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import tensorquay as tq


def test_sharded_arrays_are_saved_by_their_owners_and_resharded(minio_s3):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("jax_process.py"), minio_s3, address]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    state = tq.load(tq.CheckpointManager(minio_s3).info(1).uri, framework="numpy")
    np.testing.assert_array_equal(state["arrays"], [np.arange(96).reshape(8, 12)] * 5)
    assert state["keys"].ravel().tolist() == list(range(8))
    assert [key.tolist() for key in state["rng"].by_rank] == [[0, 0], [0, 1]]
