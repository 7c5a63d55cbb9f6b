"""Ranged reads of one version of an object."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence

from tensorquay import errors, metrics
from tensorquay.filesystems.handles import RandomAccessFile
from tensorquay.filesystems.s3 import failures, lookup
from tensorquay.filesystems.s3.bodies import ResponseBody
from tensorquay.filesystems.s3.client import Client, Reply
from tensorquay.filesystems.s3.locations import Location

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


def open_reader(client: Client, location: Location, prefetch: int) -> Reader:
    """Opens the present version with one request, which brings `prefetch` bytes along."""

    def fetch(send: Callable[..., Reply]) -> Reader:
        reply = send(Bucket=location.bucket, Key=location.key, Range=f"bytes=0-{prefetch - 1}")
        with ResponseBody(reply["Body"]) as body:
            end, size = _extent(reply, 0, location)
            start = bytearray(min(end, prefetch))
            _receive(body, [memoryview(start)])
        del start[body.received :]
        return Reader(client, location, size, reply.get("ETag", ""), start)

    if prefetch > 0 and not location.names_directory:
        try:
            # An empty object has no range to give, so it needs the HEAD after all.
            with contextlib.suppress(errors.OutOfRangeError):
                return client.run("GetObject", "read", location.uri, fetch)
        except errors.NotFoundError:
            raise lookup.no_file(client, location, "read") from None
    if headers := lookup.head(client, location, "read"):
        return Reader(client, location, headers["ContentLength"], headers.get("ETag", ""))
    raise lookup.no_file(client, location, "read")


class Reader(RandomAccessFile):
    """It holds no connection between reads, so it can be forked and pickled."""

    def __init__(
        self,
        client: Client,
        location: Location,
        size: int,
        etag: str,
        prefetched: bytes | bytearray = b"",
    ) -> None:
        super().__init__(location.uri, size, etag)
        self._client = client
        self._location = location
        self._prefetched = prefetched

    def _read(self, offset: int, buffer: memoryview) -> int:
        return self._read_vectored(offset, [buffer])

    def _read_vectored(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if offset < len(self._prefetched):
            return self._copy_prefetched(offset, buffers)
        try:
            return self._client.run(
                "GetObject", "read", self.uri, lambda send: self._fetch(send, offset, buffers)
            )
        except (errors.NotFoundError, errors.AbortedError, errors.OutOfRangeError) as cause:
            raise self._changed() from cause

    def _close(self) -> None:
        self._prefetched = b""

    def _copy_prefetched(self, offset: int, buffers: Sequence[memoryview]) -> int:
        rest = memoryview(self._prefetched)[offset:]
        available = len(rest)
        for buffer in buffers:
            count = min(len(buffer), len(rest))
            buffer[:count], rest = rest[:count], rest[count:]
        return available - len(rest)

    def _fetch(self, send: Callable[..., Reply], offset: int, buffers: Sequence[memoryview]) -> int:
        wanted = sum(map(len, buffers))
        reply = send(
            Bucket=self._location.bucket,
            Key=self._location.key,
            Range=f"bytes={offset}-{offset + wanted - 1}",
            **({"IfMatch": self.version} if self.version else {}),
        )
        with ResponseBody(reply["Body"]) as body:
            # Some stores ignore the condition.
            if reply.get("ETag", "").strip('"') != self.version.strip('"'):
                raise self._changed()
            if _extent(reply, offset, self._location)[1] != self.size:
                raise self._changed()
            _receive(body, buffers)
        if body.received < wanted:
            metrics.S3_RETRIES.add(operation="GetObject")  # the caller goes on from here
        return body.received

    def _changed(self) -> errors.Error:
        return errors.AbortedError(
            f"cannot read {self.uri}: it was replaced or deleted after it was opened; open it again"
        )


def _receive(body: ResponseBody, buffers: Sequence[memoryview]) -> None:
    """Fills `buffers`, or some of them if the connection breaks after making progress."""
    try:
        body.fill(buffers)
    except Exception as cause:
        if not body.received or failures.diagnose(cause) is None:
            raise


def _extent(reply: Reply, offset: int, location: Location) -> tuple[int, int]:
    """Where a reply that must start at `offset` ends, and the size of the whole object."""
    length = reply.get("ContentLength")
    stated = reply.get("ContentRange")
    if stated is None and offset == 0 and length is not None:
        return length, length
    if match := _CONTENT_RANGE.fullmatch(stated or ""):
        first, last, size = map(int, match.groups())
        if first == offset and last < size and length in (None, last + 1 - first):
            return last + 1, size
    raise errors.DataLossError(
        f"cannot read {location.uri}: asked for the bytes from {offset}, "
        f"the store sent {repr(stated) if stated else 'no range'}"
    )
