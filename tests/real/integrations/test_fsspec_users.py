"""pandas and pyarrow on our filesystems, and fsspec's abstract tests on S3."""

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from fsspec.registry import _registry
from fsspec.tests import abstract

from tensorquay.integrations.fsspec import as_fsspec, register

FRAME = pd.DataFrame({"group": [1, 1, 2], "name": ["a", "é", "c"], "loss": [0.5, 0.25, 0.125]})


@pytest.fixture
def url(root):
    scheme, _, path = root.partition("://")
    register("ours", scheme)
    yield f"ours://{path}"
    del _registry["ours"]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.csv.zip", "t.parquet", "t.feather"])
def test_pandas_writes_and_reads_urls(url, name):
    kind = name.split(".")[1]
    getattr(FRAME, f"to_{kind}")(f"{url}/{name}", **({"index": False} if kind == "csv" else {}))
    pd.testing.assert_frame_equal(getattr(pd, f"read_{kind}")(f"{url}/{name}"), FRAME)


def test_pyarrow_writes_and_reads_a_partitioned_dataset(root):
    scheme, _, path = root.partition("://")
    fs, table = as_fsspec(scheme), pa.Table.from_pandas(FRAME)
    pq.write_to_dataset(table, f"{path}/set", partition_cols=["group"], filesystem=fs)
    dataset = ds.dataset(f"{path}/set", filesystem=fs, partitioning="hive")
    assert dataset.to_table(filter=ds.field("group") == 1)["name"].to_pylist() == ["a", "é"]


class TestAbstractOnS3(
    abstract.AbstractFixtures,
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
):
    # These slow ones try fsspec's own pattern matching. They run on disk and in memory.
    test_copy_glob_edge_cases = test_get_glob_edge_cases = test_put_glob_edge_cases = None

    @pytest.fixture
    def fs(self, minio_s3):
        return as_fsspec("s3")

    @pytest.fixture
    def fs_path(self, minio_s3):
        return minio_s3.removeprefix("s3://")
