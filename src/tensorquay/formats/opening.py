"""Finding the checkpoint at a URI, and telling its format from its content."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from tensorquay import errors
from tensorquay.filesystems import FileSystem, RandomAccessFile, uris
from tensorquay.formats import impostors, targets
from tensorquay.formats.description import HEAD_OPTIONS, Catalog, Source
from tensorquay.formats.directory import index as indexes
from tensorquay.formats.directory.index import INDEX_NAME, SINGLE_FILE_NAME
from tensorquay.formats.directory.reading import ShardedCatalog
from tensorquay.formats.safetensors import reading as safetensors
from tensorquay.plugins.registry import get_filesystem
from tensorquay.text import listing

_SNIFF_SIZE = 1024

_READERS: list[tuple[Callable[[bytes], bool], Callable[[Source, bool], Catalog]]] = [
    (safetensors.recognises, safetensors.open_file),
]
"""For each single-file format, a test of a file's first bytes and the function that opens it."""

_FILE_NAME = re.compile(r".*\.[A-Za-z]{2,}")
_ONE_OF_MANY = re.compile(r".*-\d+-of-\d+\.\w+")
_ABSENT = (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError)


def open_catalog(uri: uris.UriLike, *, verify: bool = True) -> Catalog:
    """Opens a file, a directory or an index. It reads headers only."""
    uri = uris.as_uri(uri)
    filesystem = get_filesystem(uri)
    index_uri = uris.join(uri, INDEX_NAME)
    # The name only decides which to try first, to save a round trip.
    order = (uri, index_uri) if _FILE_NAME.fullmatch(uris.basename(uri)) else (index_uri, uri)
    failures: dict[str, errors.Error] = {}
    for candidate in order:
        try:
            file = filesystem.open_read(candidate, HEAD_OPTIONS)
        except _ABSENT as failure:
            failures[candidate] = failure
            continue
        if candidate == uri:
            return _open_file(filesystem, uri, file, verify)
        return _open_indexed_directory(filesystem, uri, file, verify)
    denied = isinstance(failures[index_uri], errors.PermissionDeniedError)
    if denied and targets.holds_file(filesystem, uris.join(uri, SINGLE_FILE_NAME)):
        name = SINGLE_FILE_NAME
    elif denied and not isinstance(failures[uri], errors.PermissionDeniedError):
        raise failures[index_uri]
    elif isinstance(failures[uri], errors.IsDirectoryError):
        name = _find_in_directory(filesystem, uri)
    else:
        raise failures[uri]
    file = filesystem.open_read(uris.join(uri, name), HEAD_OPTIONS)
    return _open_file(filesystem, uri, file, verify)


def _open_file(filesystem: FileSystem, uri: str, file: RandomAccessFile, verify: bool) -> Catalog:
    """Opens a file of tensors or an index, and takes ownership of `file`."""
    try:
        head = file.read(0, _SNIFF_SIZE)
        text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
        if safetensors.recognises(head) or not text.startswith("{"):
            return _describe(Source(file, filesystem.capabilities), verify)
        index = indexes.read(file)
    except BaseException:
        file.close()
        raise
    file.close()
    return ShardedCatalog(filesystem, uri, file, index, lambda shard: _describe(shard, verify))


def _describe(source: Source, verify: bool) -> Catalog:
    head = source.file.read(0, _SNIFF_SIZE)
    for recognises, open_file in _READERS:
        if recognises(head):
            return open_file(source, verify)
    raise impostors.diagnose(source.file.uri, head, source.file.size)


def _open_indexed_directory(
    filesystem: FileSystem, uri: str, index_file: RandomAccessFile, verify: bool
) -> Catalog:
    catalog = _open_file(filesystem, uri, index_file, verify)
    single = uris.join(uri, SINGLE_FILE_NAME)
    if not targets.holds_file(filesystem, single):
        return catalog
    catalog.close()
    if isinstance(catalog, ShardedCatalog) and catalog.index.shards is not None:
        raise errors.FailedPreconditionError(
            f"{uri} holds two checkpoints, {SINGLE_FILE_NAME} and {INDEX_NAME}; "
            "remove one, or load one by its own name"
        )
    # Beside another tool's index, the single file is what that tool would load.
    return _open_file(filesystem, uri, filesystem.open_read(single, HEAD_OPTIONS), verify)


def _find_in_directory(filesystem: FileSystem, uri: str) -> str:
    """The one file that a directory without our index offers as its checkpoint."""
    names = sorted(entry.name for entry in filesystem.list_dir(uri) if not entry.stat.is_directory)
    for usual in (SINGLE_FILE_NAME, INDEX_NAME):  # the index, if a commit has only just landed
        if usual in names:
            return usual
    found = [
        name
        for name in names
        if name.lower().endswith((".safetensors", ".safetensors.index.json"))
        and not _ONE_OF_MANY.fullmatch(name)
        and not name.startswith(".")
    ]
    if len(found) > 1:
        raise errors.FailedPreconditionError(
            f"{uri} holds several checkpoints; load one by name: {listing(found)}"
        )
    if not found:
        has_shards = any(map(_ONE_OF_MANY.fullmatch, names))
        why = f": it has shards but no {INDEX_NAME}, so no save finished" if has_shards else ""
        raise errors.NotFoundError(f"the directory {uri} holds no checkpoint{why}")
    return found[0]
