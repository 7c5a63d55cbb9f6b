"""Variant tensors, such as an iterator's state: each element's length, bytes and running CRC."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorquay import errors
from tensorquay.checksums import CRC32C
from tensorquay.formats.dtypes import Array, Shape
from tensorquay.formats.tensorflow.strings import CHECKSUM_SIZE
from tensorquay.formats.tensorflow.wire import mask, read_varint, varint


class Variant(bytes):
    """An element that only TensorFlow can interpret. The class lets it be saved as one again."""

    __slots__ = ()


def encode(value: bytes, crc: int) -> tuple[bytes, int]:
    """One element as it is stored, and `crc` continued over it."""
    crc = _continued(crc, value)
    stored = mask(crc).to_bytes(CHECKSUM_SIZE, "little")
    return varint(len(value)) + value + stored, CRC32C.update(stored, crc)


def decode(subject: str, shape: Shape, data: Array) -> Array:
    """An object array of `Variant`. `subject` names the tensor in errors."""
    values = [Variant(value) for value, _ in _elements(subject, shape, data.data)]
    return np.fromiter(values, object, len(values)).reshape(shape)


def tensor_crc(subject: str, shape: Shape, data: memoryview) -> int:
    """The CRC that the index holds for a tensor that is stored as `data`."""
    crc = 0
    for value, stored in _elements(subject, shape, data):
        crc = CRC32C.update(stored, _continued(crc, value))
    return crc


def _continued(crc: int, value: bytes | memoryview) -> int:
    """It covers the length as a fixed-width number, not as it is stored."""
    return CRC32C.update(value, CRC32C.update(len(value).to_bytes(8, "little"), crc))


def _elements(
    subject: str, shape: Shape, data: memoryview
) -> Iterator[tuple[memoryview, memoryview]]:
    damaged = errors.DataLossError(f"{subject} is damaged: its elements' lengths do not add up")
    at = 0
    for _ in range(math.prod(shape)):
        try:
            length, start = read_varint(data, min(at, len(data)))
        except ValueError:
            raise damaged from None
        at = start + length + CHECKSUM_SIZE
        yield data[start : start + length], data[start + length : at]
    if at != len(data):
        raise damaged
