"""File objects that read."""

from __future__ import annotations

import io
import operator
import os
from typing import Any

from tensorquay import errors
from tensorquay.cache import process
from tensorquay.files import disk
from tensorquay.files.views import cached_filesystem
from tensorquay.filesystems import RandomAccessFile, ReadOptions
from tensorquay.filesystems.handles import Buffer, byte_view

_CACHED_BUFFER = 4 << 10  # the blocks are the real buffer; more here is only more to copy
_LOCAL_BUFFER = 32 << 10  # copying this much costs about as much as the call that gets it
_UNCACHED_BUFFER = 1 << 20  # with the cache off, every refill is a round trip


def open_reader(uri: str) -> io.BufferedReader:
    """A binary file object for the present version of `uri`."""
    if stream := disk.open_stream(uri):
        return io.BufferedReader(stream)
    filesystem = cached_filesystem(uri)
    prefetch, buffer_size = 0, _LOCAL_BUFFER
    if filesystem.capabilities.remote:
        # With the first block on the way as it opens, a small file takes one request.
        cached = process.current().blocks.enabled
        prefetch, buffer_size = (1, _CACHED_BUFFER) if cached else (0, _UNCACHED_BUFFER)
    file = filesystem.open_read(uri, ReadOptions(prefetch=prefetch, allow_growth=True))
    return BinaryReader(file, buffer_size)


class _Cursor(io.RawIOBase):
    """A position in a `RandomAccessFile`.

    It offers no `fileno`: a library that finds one reads behind the file object's back.
    """

    mode = "rb"

    def __init__(self, file: RandomAccessFile, position: int) -> None:
        self.file = file
        self.name = file.uri
        self._position = position
        # A file with a descriptor can be followed past the size that it was opened with.
        self._descriptor: int | None = file.fileno() if hasattr(file, "fileno") else None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        if self.closed:
            raise errors.ClosedError(f"cannot use {self.name}: the file is closed")
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = operator.index(offset)
        if whence == os.SEEK_CUR:
            position += self._position
        elif whence == os.SEEK_END:
            position += self.size()
        elif whence != os.SEEK_SET:
            raise errors.InvalidArgumentError(f"cannot seek in {self.name} with whence={whence}")
        if position < 0:
            raise _BeforeStartError(f"cannot seek to byte {position} of {self.name}")
        self._position = position
        return position

    def readinto(self, buffer: Buffer, /) -> int:
        count = self.file.read_into(self._position, buffer)
        if not count and self._descriptor is not None:
            try:
                count = os.preadv(self._descriptor, [byte_view(buffer)], self._position)
            except OSError as cause:
                raise errors.from_os_error(cause, "read", self.name) from None
        self._position += count
        return count

    def readall(self) -> bytes:
        # BytesIO lends its bytes to be filled and then gives them up, both without a copy.
        content = io.BytesIO(bytes(max(self.file.size - self._position, 0)))
        with content.getbuffer() as view:
            self._position += self.file.read_into(self._position, view)
        if self._descriptor is not None:
            content.seek(0, os.SEEK_END)
            while appended := self.read(_LOCAL_BUFFER):
                content.write(appended)
        return content.getvalue()

    def close(self) -> None:
        super().close()
        self.file.close()

    def size(self) -> int:
        return self.file.size if self._descriptor is None else os.fstat(self._descriptor).st_size


class _BeforeStartError(errors.InvalidArgumentError, OSError):
    """Also an `OSError`, which is how zipfile and others learn that a file is short."""


class BinaryReader(io.BufferedReader):
    """One version of a file. A pickle of it reads the same version from the same position."""

    def __init__(self, file: RandomAccessFile, buffer_size: int, position: int = 0) -> None:
        self._cursor = _Cursor(file, position)
        self._buffer_size = buffer_size
        super().__init__(self._cursor, buffer_size)

    def size(self) -> int:
        """The offset of the end, found without moving there."""
        return self._cursor.size()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self._cursor.file, self._buffer_size, self.tell())


class TextReader(io.TextIOWrapper):
    """`io.TextIOWrapper`, which can be pickled wherever `tell` works."""

    def __init__(
        self,
        buffer: io.BufferedReader,
        encoding: str,
        errors: str | None,
        newline: str | None,
        mode: str,
    ) -> None:
        super().__init__(buffer, encoding, errors, newline)
        self._arguments = (encoding, errors, newline, mode)

    @property
    def mode(self) -> str:
        return self._arguments[-1]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.buffer, *self._arguments), {"position": self.tell()}

    def __setstate__(self, state: dict[str, int]) -> None:
        self.seek(state["position"])
