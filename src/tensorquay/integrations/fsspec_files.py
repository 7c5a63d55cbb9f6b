"""Our file objects, with what fsspec's users expect of a file."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from tensorquay.files.readers import BinaryReader
from tensorquay.files.writers import BinaryWriter
from tensorquay.filesystems import WritableFile


class SizedReader(BinaryReader):
    """In fsspec, `size` is an attribute."""

    @property
    def size(self) -> int:  # type: ignore[override]
        return super().size()


class Compressor(WritableFile):
    """Passes bytes through a codec. It closes the file beneath, which most codecs do not."""

    def __init__(self, file: WritableFile, codec: Callable[..., Any]) -> None:
        self._beneath = BinaryWriter(file, "wb")
        try:
            self._codec = codec(self._beneath, mode="w")
        except BaseException:
            self._beneath.abort()
            raise
        super().__init__(file.uri)

    def _write(self, data: memoryview) -> None:
        self._codec.write(data)

    def _publish(self) -> None:
        self._codec.close()
        self._beneath.close()

    def _discard(self) -> None:
        self._beneath.abort()
        with contextlib.suppress(ValueError):  # it wants to write a trailer
            self._codec.close()


class Deferred(WritableFile):
    """A file in an fsspec transaction: `close` finishes it, and `commit` publishes it."""

    def __init__(self, file: WritableFile) -> None:
        self._file = file
        super().__init__(file.uri)

    def commit(self) -> None:
        """Publishes the file if it was closed. One that is still open may be incomplete."""
        self.abort()
        self._file.close()

    def discard(self) -> None:
        self._file.abort()

    def _write(self, data: memoryview) -> None:
        self._file.append(data)

    def _publish(self) -> None:
        self._file.flush()

    def _discard(self) -> None:
        self._file.abort()
