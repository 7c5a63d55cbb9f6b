"""Moving bytes between the caller's memory and a connection, without copies in between."""

from __future__ import annotations

import base64
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from tensorquay import metrics
from tensorquay.checksums import CRC32C
from tensorquay.filesystems.s3 import tls

_SEND_STEP = 256 << 10  # each must go out within the connect timeout, even on a slow link
_RECEIVE_STEP = 1 << 20  # a stall loses the step that it interrupts


class RequestBody:
    """Buffers end to end, as the file object that botocore takes. It can only be rewound."""

    def __init__(
        self, buffers: Sequence[memoryview], cancelled: threading.Event | None = None
    ) -> None:
        self._buffers = buffers
        self._cancelled = cancelled
        self._size = sum(map(len, buffers))
        self.seek(0)

    def __len__(self) -> int:
        return self._size

    def checksum(self) -> str:
        """The CRC32C, as S3's headers spell it."""
        crc = 0
        for buffer in self._buffers:
            crc = CRC32C.update(buffer, crc)
        return base64.b64encode(crc.to_bytes(4, "big")).decode()

    def read(self, size: int = -1) -> memoryview | bytes:
        """The next run of bytes. The HTTP library sends whatever it gets, so `size` is ignored."""
        if self._cancelled and self._cancelled.is_set():
            raise ConnectionAbortedError("the upload was called off")
        pieces: list[memoryview] = []
        room = _SEND_STEP
        # Small buffers are joined: a copy costs less than a packet for each.
        while self._unsent and (not pieces or len(self._unsent[0]) <= room):
            buffer = self._unsent.popleft()
            if len(buffer) > room:
                self._unsent.appendleft(buffer[room:])
            pieces.append(buffer[:room])
            room -= len(pieces[-1])
        self._position += _SEND_STEP - room
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset or whence:
            raise ValueError("a request body can only be rewound")
        self._unsent = deque(buffer for buffer in self._buffers if len(buffer))
        self._position = 0
        return 0

    def tell(self) -> int:
        return self._position

    def release(self) -> None:
        """Lets go of the memory, since the library's reference cycles keep this object alive."""
        self._buffers = ()
        self.seek(0)


class ResponseBody:
    """The body of a GetObject reply. Leaving the ``with`` block gives back its connection."""

    def __init__(self, stream: Any) -> None:
        import http.client

        self.received = 0
        self._stream = stream
        # urllib3 reads into a new bytes object and copies that; the response below it does not.
        self._wrapper: Any = getattr(stream, "_raw_stream", None)
        response = getattr(self._wrapper, "_fp", None)
        self._response = response if isinstance(response, http.client.HTTPResponse) else None
        tls.read_directly(self._response)

    def fill(self, buffers: Sequence[memoryview]) -> None:
        """Fills `buffers`, or raises. Either way, `received` counts the bytes that are in place."""
        read_into = self._response.readinto if self._response else self._read_and_copy
        for buffer in buffers:
            while len(buffer):
                count = read_into(buffer[:_RECEIVE_STEP])
                if not count:
                    raise ConnectionResetError("the connection was cut in the middle of a reply")
                self.received += count
                buffer = buffer[count:]

    def _read_and_copy(self, buffer: memoryview) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def __enter__(self) -> ResponseBody:
        return self

    def __exit__(self, *exception: object) -> None:
        metrics.S3_BYTES.add(self.received, direction="read")
        if not (self._response and self._response.length == 0 and self._response.isclosed()):
            self._stream.close()  # with bytes unread, the connection cannot be used again
        if self._response is not None:
            self._wrapper.release_conn()
