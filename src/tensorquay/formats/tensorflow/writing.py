"""Writing a bundle: new data files, then the index, and only then the old data files go.

A data file's name holds the number of data files. Each save uses a number that the present index
does not, adding an empty file if need be, so it never touches what that index refers to.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence

from tensorquay import errors
from tensorquay.checksums import CRC32C
from tensorquay.filesystems import FileSystem, WritableFile, uris
from tensorquay.formats import flat, locating, targets
from tensorquay.formats.contents import Contents, OutgoingTensor, SaveOptions
from tensorquay.formats.description import HEAD_OPTIONS
from tensorquay.formats.directory.writing import plan_shards
from tensorquay.formats.tensorflow import index as indexes
from tensorquay.formats.tensorflow import names, strings, variants
from tensorquay.formats.tensorflow.index import CODES, MAX_SHARDS, STRING, VARIANT, Entry, Index
from tensorquay.text import listing, quote


def check(contents: Contents) -> None:
    """Refuses what a bundle cannot hold."""
    flat.check(contents, "a TensorFlow checkpoint", lambda dtype: dtype.name in CODES)
    if refused := [t.name for t in contents.tensors if t.name[:1] in ("", "\0")]:
        raise errors.InvalidArgumentError(
            f"TensorFlow reserves names that are empty or start with NUL: {listing(refused)}"
        )
    for tensor in contents.tensors:
        if tensor.dtype.hasobject and not callable(tensor.data):
            _strings(tensor)


def write_bundle(
    filesystem: FileSystem, uri: str, contents: Contents, options: SaveOptions
) -> None:
    """Creates or replaces the bundle at a prefix. At every moment the old or the new one loads."""
    prefix = _prefix(filesystem, uri)
    index_uri = prefix + names.INDEX_SUFFIX
    old = _present_count(filesystem, index_uri)
    if old is not None and not options.overwrite:
        raise errors.AlreadyExistsError(f"cannot save to {prefix}: {index_uri} exists")
    groups = list(plan_shards(contents.tensors, options.max_shard_size or 2**63).values())
    count = next(
        count
        for count in itertools.count(len(groups))
        if count != old
        # A create-only save steps around the files of a rival, whether it is alive or was killed.
        and (
            options.overwrite
            or not targets.holds_file(filesystem, names.data_file(prefix, 0, count))
        )
    )
    if count > MAX_SHARDS:
        raise errors.InvalidArgumentError(
            f"cannot save {prefix} as {count} data files: the limit is {MAX_SHARDS}"
        )
    entries: dict[bytes, Entry] = {}
    written: list[str] = []
    try:
        contents.announce([tensor.name for tensor in contents.tensors])
        for shard, group in enumerate(groups + [[]] * (count - len(groups))):
            data_uri = names.data_file(prefix, shard, count)
            size = None if any(t.dtype.hasobject for t in group) else sum(t.nbytes for t in group)
            with targets.open_writer(filesystem, data_uri, options, size) as file:
                entries.update(_write_tensors(file, shard, group, options))
            written.append(data_uri)
        data = indexes.encode(Index(count, entries))
        if len(data) > indexes.MAX_SIZE:
            raise errors.InvalidArgumentError(
                f"cannot save {prefix}: its index would be over {indexes.MAX_SIZE} bytes"
            )
    except BaseException:
        _discard(filesystem, written)
        raise
    _commit(filesystem, index_uri, data, written, options)
    try:
        if old:
            filesystem.delete_files([names.data_file(prefix, shard, old) for shard in range(old)])
    except errors.Error as error:
        warnings.warn(f"{prefix} was saved, but its old data remains: {error}", stacklevel=2)


def _prefix(filesystem: FileSystem, uri: str) -> str:
    """The prefix that `uri` stands for, unless loading it would find something else."""
    suffix = len(names.INDEX_SUFFIX)
    prefix = uri[:-suffix] if uri.lower().endswith(names.INDEX_SUFFIX) else uri
    if prefix.endswith("/") or uris.basename(prefix) in ("", ".", ".."):
        raise errors.InvalidArgumentError(
            f"cannot save to {uri}: a TensorFlow checkpoint takes a prefix, such as "
            f"{uris.join(prefix, 'model')}, not a directory"
        )
    if names.prefix_of_data_file(prefix):
        raise errors.InvalidArgumentError(f"cannot save to {uri}: give the prefix, not a data file")
    if locating.is_taken(filesystem, prefix):
        raise errors.FailedPreconditionError(
            f"cannot save a TensorFlow checkpoint at {prefix}: a file or another checkpoint has "
            "that name, and would be loaded in its place; remove it, or choose another prefix"
        )
    return prefix


def _present_count(filesystem: FileSystem, index_uri: str) -> int | None:
    """How many data files the index names; None if there is no index."""
    try:
        with filesystem.open_read(index_uri, HEAD_OPTIONS) as file:
            return indexes.read(file).shards
    except (errors.NotFoundError, errors.PermissionDeniedError):  # see `targets.holds_file`
        return None
    except errors.DataLossError:  # of no use to any tool, and its data files cannot be known
        return 0


def _write_tensors(
    file: WritableFile, shard: int, tensors: Sequence[OutgoingTensor], options: SaveOptions
) -> Iterator[tuple[bytes, Entry]]:
    for tensor in tensors:
        offset = file.tell()
        if tensor.dtype.hasobject:
            code, crc = _write_objects(file, _strings(tensor))
            options.advance(tensor.nbytes)
        else:
            code, crc = CODES[tensor.dtype.name], flat.send(file, tensor, options.advance, CRC32C)
        size = file.tell() - offset
        yield tensor.name.encode(), Entry(code, tensor.shape, shard, offset, size, crc)


def _write_objects(file: WritableFile, values: Sequence[bytes]) -> tuple[int, int]:
    """Appends strings, or the variants that a load gave. Returns their dtype's code and CRC."""
    if values and all(isinstance(value, variants.Variant) for value in values):
        crc = 0
        for value in values:
            stored, crc = variants.encode(value, crc)
            file.append(stored)
        return VARIANT, crc
    head, crc = strings.encode_lengths(list(map(len, values)))
    file.append(head)
    for value in values:
        crc = CRC32C.update(value, crc)
        file.append(value)
    return STRING, crc


def _strings(tensor: OutgoingTensor) -> list[bytes]:
    blocks = tensor.data() if callable(tensor.data) else [tensor.data]
    values = [value for block in blocks for value in block.flat]
    if kinds := {type(value).__name__ for value in values if not isinstance(value, bytes)}:
        raise errors.InvalidTypeError(
            f"TensorFlow's strings are bytes, and {quote(tensor.name)} holds "
            f"{', '.join(sorted(kinds))}; encode text first"
        )
    return values


def _commit(
    filesystem: FileSystem, uri: str, data: bytes, written: Sequence[str], options: SaveOptions
) -> None:
    """Publishes the index. If that certainly did not happen, the data files are removed."""
    try:
        with targets.open_writer(filesystem, uri, options, len(data)) as file:
            file.append(data)
    except BaseException as failure:
        # A request that timed out or was interrupted may yet land, and would need its data.
        undecided = not isinstance(failure, Exception) or isinstance(
            failure, errors.UnavailableError | errors.DeadlineExceededError
        )
        if not (undecided and filesystem.capabilities.remote):
            with contextlib.suppress(errors.Error):
                if _present_count(filesystem, uri) != len(written):
                    _discard(filesystem, written)
        raise


def _discard(filesystem: FileSystem, files: Sequence[str]) -> None:
    with contextlib.suppress(errors.Error):
        filesystem.delete_files(files)
