"""Snappy, which early TensorFlow 1 releases compressed index blocks with.

The libraries for it are compiled, and this is all that reading needs.
"""

from __future__ import annotations

from tensorquay.formats.tensorflow.wire import read_varint

_LITERAL, _NEAR_COPY = 0, 1


def decompress(data: bytes) -> bytes:
    """Raises `ValueError` for a malformed block. The result is at most 22 times as long."""
    size, at = read_varint(data, 0)
    out = bytearray()
    while at < len(data) and len(out) < size:
        high, kind = divmod(data[at], 4)
        width = max(high - 59, 0) if kind == _LITERAL else 1 << kind - 1
        operand = int.from_bytes(data[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if kind == _LITERAL:
            length = (operand if width else high) + 1
            out += data[at : at + length]
            at += length
            continue
        length, distance = high + 1, operand
        if kind == _NEAR_COPY:
            length, distance = high % 8 + 4, high // 8 * 256 + operand
        if not 0 < distance <= len(out):
            raise ValueError("a compressed block refers to data before its start")
        start = len(out) - distance
        out += (out[start : start + length] * -(-length // distance))[:length]
    if at != len(data) or len(out) != size:
        raise ValueError("a compressed block does not have its declared size")
    return bytes(out)
