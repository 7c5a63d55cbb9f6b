"""``s3://`` and ``s3a://``: Amazon S3 and the stores that speak its protocol."""

from tensorquay.filesystems.s3.filesystem import S3FileSystem
from tensorquay.filesystems.s3.retries import RetryPolicy

__all__ = ["RetryPolicy", "S3FileSystem"]
