"""Copying inside the store."""

from __future__ import annotations

import contextlib

from tensorquay import errors
from tensorquay.filesystems.s3 import lookup, parts
from tensorquay.filesystems.s3.client import Client
from tensorquay.filesystems.s3.locations import Location
from tensorquay.filesystems.s3.uploads import Upload
from tensorquay.threads import parallel_map

# One request may copy 5 GB, but parts go side by side and each answers within the read timeout.
COPY_PART_SIZE = 256 << 20


def copy_object(client: Client, source: Location, target: Location, size: int, etag: str) -> None:
    """Copies one version of an object, with its content type and metadata."""
    action = f"copy {source.uri} to"
    if size <= COPY_PART_SIZE:
        client.call(
            "CopyObject",
            action,
            target,
            Key=target.key,
            CopySource={"Bucket": source.bucket, "Key": source.key},
            CopySourceIfMatch=etag,
            **client.settings.storage_parameters(),
        )
        return
    upload = Upload(client, target, like=lookup.head(client, source, "copy"), checksums=False)
    step = parts.part_size(1, COPY_PART_SIZE, size)

    def copy_part(start: int) -> None:
        upload.copy_part(start // step + 1, source, etag, start, min(start + step, size))

    try:
        parallel_map(copy_part, range(0, size, step), client.settings.concurrency)
        upload.complete()
    finally:
        with contextlib.suppress(errors.Error):
            upload.abort()
