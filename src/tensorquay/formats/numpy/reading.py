"""Describing a ``.npy`` or an ``.npz``."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from tensorquay import errors
from tensorquay.checksums import CRC32
from tensorquay.formats.description import Catalog, Extent, Piece, Source, StoredTensor
from tensorquay.formats.dtypes import UINT8, native
from tensorquay.formats.numpy import header as headers
from tensorquay.formats.numpy.header import Header
from tensorquay.formats.refusals import refused
from tensorquay.formats.structure import Leaf, Structure, natural_name
from tensorquay.formats.zip.reading import Archive, Opened
from tensorquay.text import quote

SUFFIX = ".npy"

_PICKLED = "is an object array, which is a pickle, and tensorquay runs no code from a file"


def open_npy(source: Source) -> Catalog:
    """Reads the header. The format has no checksum."""
    file, name = source.file, natural_name(())
    header, data = _read_header(file.uri, lambda length: file.read(0, length), file.size)
    if header.dtype.hasobject:
        raise errors.UnimplementedError(f"{file.uri} {_PICKLED}")
    piece = header.piece(Extent(source, len(data), header.nbytes))
    tensor = StoredTensor(name, native(header.dtype), header.shape, (piece,))
    return Catalog(file.uri, "npy", {name: tensor}, [source], structure=Structure(Leaf(name)))


def is_npz(archive: Archive) -> bool:
    return not archive.members or any(name.endswith(SUFFIX) for name in archive.members)


class NpzCatalog(Catalog):
    """An array's header is read when the array is first wanted."""

    def __init__(self, archive: Archive) -> None:
        super().__init__(archive.uri, "npz", {}, [archive.source])
        self._archive = archive
        files = [member for name, member in archive.members.items() if not name.endswith("/")]
        self._members = {member.name.removesuffix(SUFFIX): member for member in files}
        if len(self._members) < len(files):
            raise errors.DataLossError(f"{self.uri} is damaged: two of its members have one name")
        self._described: dict[str, StoredTensor] = {}

    @property
    def names(self) -> Collection[str]:
        return self._members.keys()

    def select(self, names: Collection[str]) -> list[StoredTensor]:
        self._require(names)
        fresh = {self._members[name] for name in names if name not in self._described}
        for tensor in self._archive.open(fresh, self._describe):
            self._described[tensor.name] = tensor
        return [self._described[name] for name in names]

    def _describe(self, opened: Opened) -> StoredTensor:
        member, extent, _ = opened
        name = member.name.removesuffix(SUFFIX)
        if name == member.name:  # NumPy gives the bytes of such a member
            return StoredTensor(name, UINT8, (member.size,), (Piece(extent, (member.size,)),))
        subject = f"array {quote(name)} of {self.uri}"
        header, data = _read_header(subject, opened.peek, member.size)
        if header.dtype.hasobject:
            piece = refused(Piece(extent, header.shape), f"{subject} {_PICKLED}")
            return StoredTensor(name, np.dtype(object), header.shape, (piece,))
        # Taking the header's share out of the CRC lets the data be checked in its destination.
        size = header.nbytes
        crc = CRC32.combine(CRC32.update(data), member.crc, size)
        if crc and not size:
            raise errors.DataLossError(f"{subject} is damaged: it does not match its checksum")
        extent = Extent(extent.source, extent.offset + len(data), size, CRC32, size, (crc,))
        return StoredTensor(name, native(header.dtype), header.shape, (header.piece(extent),))


def _read_header(subject: str, peek: Callable[[int], bytes], size: int) -> tuple[Header, bytes]:
    """The header of a ``.npy`` of `size` bytes, and the bytes that it takes."""
    try:
        header, data = headers.read(peek)
        pickled = header.dtype.hasobject  # and then each element takes a byte or more
        spare = size - len(data) - (math.prod(header.shape) if pickled else header.nbytes)
        if spare < 0:
            raise EOFError(f"{header.dtype}{list(header.shape)} needs {-spare} more bytes")
        if spare and not pickled:
            raise ValueError(
                f"it has {spare} bytes after {header.dtype}{list(header.shape)}; "
                "if those are further arrays, save them together as an .npz"
            )
    except errors.Error:
        raise
    except EOFError as cause:
        raise errors.DataLossError(
            f"{subject} is truncated, as by a download or a copy that did not finish: {cause}"
        ) from None
    except ValueError as cause:
        raise errors.DataLossError(f"{subject} is damaged: {cause}") from None
    return header, data
