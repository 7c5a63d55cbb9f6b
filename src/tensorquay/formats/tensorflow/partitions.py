"""Variables that were saved in parts. Each part is an entry of its own, under an encoded key."""

from __future__ import annotations

from tensorquay.formats.dtypes import Shape
from tensorquay.formats.tensorflow.index import Box

KEY_MARK = b"\0"
"""What a part's key starts with, and no tensor's name does."""


def key(name: bytes, box: Box) -> bytes:
    """The key of a part. Its encoding sorts as the name and the numbers themselves would."""
    escaped = b"\0\xff".join(run.replace(b"\xff", b"\xff\0") for run in name.split(b"\0"))
    rank = bytes([1, len(box)]) if box else b"\0"
    numbers = b"".join(_signed(number) for axis in box for number in axis)
    return KEY_MARK + escaped + b"\0\x01" + rank + numbers


def _signed(number: int) -> bytes:
    """Two's complement, with as many leading bits flipped as it has bytes."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def place(box: Box, shape: Shape) -> tuple[Shape, Shape]:
    """The corner and the shape of a box of a tensor. Raises `ValueError` if it is not inside."""
    if len(box) == len(shape):
        axes = [
            (start, whole if length < 0 else length, whole)
            for (start, length), whole in zip(box, shape, strict=True)
        ]
        if all(start + length <= whole for start, length, whole in axes):
            return tuple(axis[0] for axis in axes), tuple(axis[1] for axis in axes)
    raise ValueError("one of its parts lies outside it")
