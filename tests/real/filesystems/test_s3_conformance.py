"""The conformance suite on MinIO, and on the mocked S3 that users test with."""

import pytest

import tensorquay as tq


@pytest.mark.parametrize("check", tq.testing.CHECKS, ids=str)
def test_minio_conforms(check, minio_s3):
    check(minio_s3)


def test_the_mocked_s3_conforms(mocked_s3):
    results = tq.testing.check_filesystem(mocked_s3)
    assert [result.name for result in results] == [check.name for check in tq.testing.CHECKS]
    assert [result for result in results if result.status != "passed"] == []
