"""torch and pandas on `tq.open`'s objects, and reading through a link that breaks."""

import os

import pandas as pd
import pytest
import torch

import tensorquay as tq
from harness import faults
from harness.proxy import proxied


@pytest.fixture(params=["file", "mem", "s3"])
def uri(request, tmp_path):
    if request.param == "file":
        return str(tmp_path / "f")
    return request.getfixturevalue({"mem": "mem_root", "s3": "minio_s3"}[request.param]) + "/f"


@pytest.mark.parametrize(
    ("opener", "zipped"), [(tq.open, True), (tq.open, False), (tq.gfile.GFile, True)]
)
def test_torch_saves_and_loads(uri, opener, zipped):
    state = {"w": torch.arange(500_000.0), "step": 3}
    with opener(uri, "wb") as file:
        torch.save(state, file, _use_new_zipfile_serialization=zipped)
    with opener(uri, "rb") as file:
        loaded = torch.load(file, weights_only=True)
    assert torch.equal(loaded["w"], state["w"])
    assert loaded["step"] == 3


@pytest.mark.parametrize(
    ("kind", "binary", "options"),
    [
        ("csv", "", {}),
        ("csv", "b", {}),
        ("csv", "b", {"compression": "gzip"}),
        ("csv", "b", {"compression": "zip"}),
        ("json", "", {}),
        ("parquet", "b", {}),
        ("feather", "b", {}),
        ("pickle", "b", {}),
    ],
)
def test_pandas_writes_and_reads(uri, kind, binary, options):
    frame = pd.DataFrame({"n": range(3000), "text": ["é,\n"] * 3000})
    with tq.open(uri, f"w{binary}") as file:
        getattr(frame, f"to_{kind}")(file, **options, **({"index": False} if kind == "csv" else {}))
    with tq.open(uri, f"r{binary}") as file:
        pd.testing.assert_frame_equal(getattr(pd, f"read_{kind}")(file, **options), frame)


class Records(torch.utils.data.Dataset):
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file.seek(index << 18)
        return self.file.read(1 << 18)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_read_the_parents_file(uri):
    data = os.urandom(8 << 18)
    with tq.open(uri, "wb") as file:
        file.write(data)
    with tq.open(uri, "rb") as file:
        for _ in range(3):  # which leaves readahead under way
            file.read(100_000)
        loader = torch.utils.data.DataLoader(
            Records(file), batch_size=None, num_workers=2, multiprocessing_context="fork"
        )
        assert b"".join(loader) == data


@pytest.mark.parametrize("fault", [faults.CUT_BODY, faults.SLOW_DOWN, faults.DROP_REPLY])
def test_readahead_and_downloads_are_exact_over_a_faulty_link(minio_s3, tmp_path, fault):
    data = os.urandom(40 << 20)
    with tq.open(f"{minio_s3}/f", "wb") as file:
        file.write(data)
    tq.cache.clear()
    with proxied() as proxy:
        rule = proxy.inject(fault, "GetObject", every=4, times=None)
        with tq.open(f"{minio_s3}/f", "rb") as file:
            assert b"".join(iter(lambda: file.read(300_000), b"")) == data
        tq.gfile.copy(f"{minio_s3}/f", tmp_path / "f")
    assert rule.hits
    assert (tmp_path / "f").read_bytes() == data
