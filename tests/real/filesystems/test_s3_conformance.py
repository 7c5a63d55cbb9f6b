"""The conformance suite on MinIO."""

import pytest

import tensorquay as tq


@pytest.mark.parametrize("check", tq.testing.CHECKS, ids=str)
def test_minio_conforms(check, minio_s3):
    check(minio_s3)
