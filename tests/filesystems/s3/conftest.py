"""A filesystem on moto, with the proxy in between."""

import random

import botocore.session
import pytest

from harness.proxy import Proxy
from tensorquay.filesystems import ReadOptions, WriteOptions
from tensorquay.filesystems.s3 import RetryPolicy, S3FileSystem
from tensorquay.testing.s3 import ACCESS_KEY, SECRET_KEY


class Store:
    """`fs` goes through `proxy`; `put`, `get`, `stored` and `uploads` are another client's view."""

    part = 5 << 20

    def __init__(self, uri, proxy, other):
        self.uri, self.proxy, self.other = uri, proxy, other
        self.bucket = uri.removeprefix("s3://")
        self.fs = self.filesystem()

    def filesystem(self, **options):
        retry = RetryPolicy(attempts=4, initial_delay=0)
        usual = {"endpoint_url": self.proxy.url, "part_size": self.part, "retry": retry}
        return S3FileSystem(**usual | options)

    def __truediv__(self, key):
        return f"{self.uri}/{key}"

    def put(self, key, data=b"x", **attributes):
        self.other.put_object(Bucket=self.bucket, Key=key, Body=data, **attributes)

    def get(self, key):
        return self.other.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def head(self, key):
        return self.other.head_object(Bucket=self.bucket, Key=key)

    def stored(self):
        listing = self.other.list_objects_v2(Bucket=self.bucket)
        return sorted(item["Key"] for item in listing.get("Contents", ()))

    def uploads(self):
        return self.other.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])

    def write(self, key, data, **options):
        with self.fs.open_write(self / key, WriteOptions(**options)) as file:
            file.append(data)

    def read(self, key, **options):
        with self.fs.open_read(self / key, ReadOptions(**options)) as file:
            return file.read(0, file.size)


@pytest.fixture(scope="session")
def other_client(mocked_s3_endpoint):
    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=mocked_s3_endpoint,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
    )


@pytest.fixture
def s3(mocked_s3, mocked_s3_endpoint, other_client):
    with Proxy(mocked_s3_endpoint) as proxy:
        yield Store(mocked_s3, proxy, other_client)


@pytest.fixture(scope="session")
def big():
    """Random bytes that fill two parts and start a third."""
    return random.Random(0).randbytes(2 * Store.part + 1000)


@pytest.fixture(params=["one request", "multipart"])
def content(request, big):
    return big[: 1000 if request.param == "one request" else Store.part + 1000]
