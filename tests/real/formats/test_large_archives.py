"""Members and offsets past 4 GiB, which need zip64."""

import zipfile

import numpy as np
import pytest
import torch

import tensorquay as tq

ROW = np.arange(1 << 17, dtype=np.int64)
HUGE = np.broadcast_to(ROW, (4100, len(ROW)))  # 4.004 GiB, in 1 MiB of memory


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "huge.npz"
    (tmp_path / "huge.npz").unlink()


def assert_readable(path):
    assert tq.load(path, keys=["after"])["after"].tolist() == [0, 1, 2]
    with tq.open_tensors(path) as tensors:
        assert np.asarray(tensors["huge"][-1]).tobytes() == ROW.tobytes()
    assert tq.verify(path).verified == ("huge", "after")


def test_an_npz_from_numpy_is_read(path):
    np.savez(path, huge=HUGE, after=np.arange(3))
    assert_readable(path)


def test_an_npz_of_ours_is_read_by_numpy(path):
    tq.save(path, {"huge": HUGE, "after": np.arange(3)}, durable=False)
    assert_readable(path)
    with np.load(path) as theirs, zipfile.ZipFile(path) as archive:
        assert theirs["after"].tolist() == [0, 1, 2]
        assert archive.getinfo("huge.npy").file_size > HUGE.nbytes > 2**32
        assert archive.testzip() is None


def test_a_pytorch_file_is_read(path):
    huge = torch.from_numpy(np.zeros(HUGE.shape, np.int64))  # untouched pages take no memory
    huge[-1] = torch.from_numpy(ROW)
    torch.save({"huge": huge, "after": torch.arange(3)}, path)
    assert_readable(path)
