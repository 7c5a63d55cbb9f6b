"""Writing an archive from start to end, with no seeking back."""

from __future__ import annotations

import struct

from tensorquay.filesystems import WritableFile
from tensorquay.formats.zip import records
from tensorquay.formats.zip.records import CENTRAL, END, END64, IN_ZIP64, LOCAL, LOCATOR

MAX_NAME_SIZE = 0xFFFF
MEMBER_OVERHEAD = 148
"""The bytes that a member takes besides its data and two copies of its name."""

_VERSION = 45  # zip64
_UNIX = 3 << 8
_MODE = 0o100644 << 16
_FLAGS = records.HAS_DESCRIPTOR | records.UTF8_NAME
_TIME, _DATE = 0, 0x21  # the start of 1980, so that the same arrays give the same bytes


class ArchiveWriter:
    """Puts zip records around data that the caller appends. Every size is 64-bit."""

    def __init__(self, file: WritableFile, method: int) -> None:
        self._file = file
        self._common = (_VERSION, _FLAGS, method, _TIME, _DATE)
        self._directory = bytearray()
        self._count = 0
        self._current = (b"", 0, 0)

    def begin(self, name: str) -> None:
        """Starts a member. Its data goes to the file next."""
        encoded, offset = name.encode(), self._file.tell()
        extra = _zip64(0, 0)
        sizes = (IN_ZIP64, IN_ZIP64, len(encoded), len(extra))
        header = LOCAL.pack(records.LOCAL_MARK, *self._common, 0, *sizes)
        self._file.append(header + encoded + extra)
        self._current = encoded, offset, self._file.tell()

    def end(self, size: int, crc: int) -> None:
        """Ends the member. `size` and `crc` describe its data before compression."""
        name, offset, start = self._current
        stored = self._file.tell() - start
        self._file.append(records.DESCRIPTOR64.pack(records.DESCRIPTOR_MARK, crc, stored, size))
        extra = _zip64(size, stored, offset)
        sizes = (IN_ZIP64, IN_ZIP64, len(name), len(extra), 0)
        place = (0, 0, _MODE, IN_ZIP64)
        self._directory += CENTRAL.pack(
            records.CENTRAL_MARK, _UNIX | _VERSION, *self._common, crc, *sizes, *place
        )
        self._directory += name + extra
        self._count += 1

    def finish(self) -> None:
        """Appends the directory. The file is left open."""
        count, size, start = self._count, len(self._directory), self._file.tell()
        tail = self._directory
        if count:  # NumPy knows an empty archive only by the plain end record
            own = (records.END64_MARK, END64.size - 12, _VERSION, _VERSION, 0, 0)
            tail += END64.pack(*own, count, count, size, start)
            tail += LOCATOR.pack(records.LOCATOR_MARK, 0, start + size, 1)
        count, size, start = min(count, 0xFFFF), min(size, IN_ZIP64), min(start, IN_ZIP64)
        self._file.append(tail + END.pack(records.END_MARK, 0, 0, count, count, size, start, 0))


def _zip64(*values: int) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", records.ZIP64_TAG, 8 * len(values), *values)
