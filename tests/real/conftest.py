"""Fixtures for the tests against real things."""

import pytest

from harness.minio import minio_server
from tensorquay.testing.s3 import mocked_bucket


@pytest.fixture(scope="session")
def minio_endpoint():
    """The URL of the session's MinIO."""
    with minio_server() as endpoint:
        yield endpoint


@pytest.fixture
def minio_s3(minio_endpoint):
    """The URI of an empty MinIO bucket, with s3:// and the AWS_* variables pointed at it."""
    with mocked_bucket(minio_endpoint) as uri:
        yield uri
