"""Making, damaging and comparing tensors and their files, in tests."""

import json
import struct

import numpy as np

import tensorquay as tq


def random_array(shape, dtype="float32", seed=0):
    """Random bits, so NaNs with payloads too."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
    return bits.view(dtype).reshape(shape)


def assert_same(actual, expected):
    """The same containers, keys, types and bits, all the way down."""
    assert type(actual).__name__ == type(expected).__name__
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        identical = actual.tobytes() == expected.tobytes()  # spares pytest a diff of megabytes
        assert identical
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected


def read_bytes(uri):
    with tq.get_filesystem(uri).open_read(str(uri)) as file:
        return file.read(0, file.size)


def write_bytes(uri, data):
    with tq.get_filesystem(uri).open_write(str(uri)) as file:
        file.append(data)


def flip(uri, offset, mask=1):
    data = bytearray(read_bytes(uri))
    data[offset] ^= mask
    write_bytes(uri, data)


def safetensors_bytes(header, data=b""):
    """A file with any header: JSON text, or a value to encode."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def names_in(uri):
    return sorted(entry.name for entry in tq.get_filesystem(uri).list_dir(str(uri)))
