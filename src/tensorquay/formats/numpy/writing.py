"""Writing a ``.npy`` or an ``.npz``."""

from __future__ import annotations

import zlib

from tensorquay import errors
from tensorquay.checksums import CRC32
from tensorquay.filesystems import FileSystem, WritableFile
from tensorquay.formats import flat, targets
from tensorquay.formats.contents import Contents, OutgoingTensor, SaveOptions
from tensorquay.formats.numpy import header
from tensorquay.formats.numpy.reading import SUFFIX
from tensorquay.formats.zip.records import DEFLATED, STORED
from tensorquay.formats.zip.writing import MAX_NAME_SIZE, MEMBER_OVERHEAD, ArchiveWriter
from tensorquay.progress import Advance
from tensorquay.text import listing


def check_npy(contents: Contents) -> None:
    """Refuses what a ``.npy`` cannot hold."""
    flat.check(contents, ".npy", header.holds)
    if len(contents.tensors) != 1:
        names = [tensor.name for tensor in contents.tensors]
        raise errors.InvalidArgumentError(
            f"a .npy holds one array, not {len(names)} ({listing(names, 3)}); use .npz"
        )


def check_npz(contents: Contents) -> None:
    """Refuses what an ``.npz`` cannot hold."""
    flat.check(contents, ".npz", header.holds)
    if refused := [
        tensor.name
        for tensor in contents.tensors
        if "\0" in tensor.name or len((tensor.name + SUFFIX).encode()) > MAX_NAME_SIZE
    ]:
        raise errors.InvalidArgumentError(
            f"a name in an .npz has no NUL and is under 64 KiB, unlike {listing(refused, 3)}"
        )


def write_npy(filesystem: FileSystem, uri: str, contents: Contents, options: SaveOptions) -> None:
    """Writes `contents`, which `check_npy` has passed, atomically."""
    (tensor,) = contents.tensors
    head = header.encode(tensor.dtype, tensor.shape)
    with targets.open_writer(filesystem, uri, options, len(head) + tensor.nbytes) as file:
        contents.announce([tensor.name])
        file.append(head)
        flat.send(file, tensor, options.advance)


def write_npz(filesystem: FileSystem, uri: str, contents: Contents, options: SaveOptions) -> None:
    """Writes `contents`, which `check_npz` has passed, atomically."""
    members = [(t.name + SUFFIX, header.encode(t.dtype, t.shape), t) for t in contents.tensors]
    size = sum(MEMBER_OVERHEAD + 2 * len(name) + len(head) + t.nbytes for name, head, t in members)
    send, method = (_deflate, DEFLATED) if options.compress else (_store, STORED)
    with targets.open_writer(filesystem, uri, options, size) as file:
        contents.announce([tensor.name for tensor in contents.tensors])
        archive = ArchiveWriter(file, method)
        for name, head, tensor in members:
            archive.begin(name)
            crc = send(file, head, tensor, options.advance)
            archive.end(len(head) + tensor.nbytes, crc)
        archive.finish()


def _store(file: WritableFile, head: bytes, tensor: OutgoingTensor, advance: Advance) -> int:
    file.append(head)
    return flat.send(file, tensor, advance, CRC32, CRC32.update(head))


def _deflate(file: WritableFile, head: bytes, tensor: OutgoingTensor, advance: Advance) -> int:
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    crc = CRC32.update(head)
    file.append(deflater.compress(head))
    for run in flat.runs(tensor.buffers(), advance):
        crc = CRC32.update(run, crc)
        file.append(deflater.compress(run))
    file.append(deflater.flush())
    return crc
