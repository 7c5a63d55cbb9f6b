"""String tensors: every length as a varint, a checksum of the lengths, and then all the bytes."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from tensorquay import errors
from tensorquay.checksums import CRC32C
from tensorquay.formats.dtypes import Array, Shape
from tensorquay.formats.tensorflow.wire import mask, read_varint, varint

CHECKSUM_SIZE = 4


def encode_lengths(lengths: Sequence[int]) -> tuple[bytes, int]:
    """What precedes the bytes of the strings, and the CRC that those bytes continue."""
    crc = _lengths_crc(lengths)
    stored = mask(crc).to_bytes(CHECKSUM_SIZE, "little")
    return b"".join(map(varint, lengths)) + stored, CRC32C.update(stored, crc)


def decode(subject: str, shape: Shape, data: Array) -> Array:
    """An object array of `bytes`. `subject` names the tensor in errors."""
    view = data.data
    lengths, at = _read_lengths(subject, shape, view)
    at += CHECKSUM_SIZE
    strings = np.empty(len(lengths), object)
    for number, length in enumerate(lengths):
        strings[number] = bytes(view[at : at + length])
        at += length
    return strings.reshape(shape)


def tensor_crc(subject: str, shape: Shape, data: memoryview) -> int:
    """The CRC that the index holds for a tensor that is stored as `data`."""
    lengths, at = _read_lengths(subject, shape, data)
    return CRC32C.update(data[at:], _lengths_crc(lengths))


def _lengths_crc(lengths: Sequence[int]) -> int:
    """It covers the lengths as fixed-width numbers, not as they are stored."""
    layout = "".join("I" if length < 2**32 else "Q" for length in lengths)
    return CRC32C.update(struct.Struct(f"<{layout}").pack(*lengths))


def _read_lengths(subject: str, shape: Shape, data: memoryview) -> tuple[list[int], int]:
    lengths, at = [], 0
    try:
        for _ in range(math.prod(shape)):
            length, at = read_varint(data, at)
            lengths.append(length)
    except ValueError:
        at = len(data)
    if at + CHECKSUM_SIZE + sum(lengths) != len(data):
        raise errors.DataLossError(f"{subject} is damaged: its strings' lengths do not add up")
    return lengths, at
