"""Choosing the format that a URI asks for, and writing a checkpoint in it."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from typing import NamedTuple

from tensorquay import errors
from tensorquay.filesystems import FileSystem, uris
from tensorquay.formats import targets
from tensorquay.formats.contents import Contents, SaveOptions
from tensorquay.formats.directory.index import INDEX_NAME
from tensorquay.formats.directory.writing import write_directory
from tensorquay.formats.safetensors import writing as safetensors
from tensorquay.plugins.registry import get_filesystem


class _Format(NamedTuple):
    check: Callable[[Contents], None]
    """Refuses what the format cannot hold, before anything is written."""
    write: Callable[[FileSystem, str, Contents, SaveOptions], object]
    shards: bool = False


_DIRECTORY = _Format(safetensors.check, write_directory, shards=True)
_FORMATS = {"safetensors": _Format(safetensors.check, safetensors.write_file)}
_SUFFIXES = {".safetensors": "safetensors"}

# Each promises a format that we do not write.
_FOREIGN_SUFFIXES = {
    *(".pt", ".pth", ".pkl", ".pickle", ".h5", ".hdf5", ".keras", ".gguf", ".onnx"),
    *(".pb", ".tflite", ".msgpack", ".json", ".zip", ".tar", ".gz"),
}
# Each is used for several formats, so a caller who names the format may have it.
_VAGUE_SUFFIXES = frozenset({".bin", ".ckpt"})


def write_checkpoint(
    uri: uris.UriLike, contents: Contents, options: SaveOptions, format: str | None = None
) -> None:
    """Writes `contents` atomically, in `format` or the one that the suffix names."""
    uri = uris.as_uri(uri)
    filesystem = get_filesystem(uri)
    chosen = _choose(filesystem, uri, format, options)
    try:
        if options.max_shard_size is not None and not chosen.shards:
            raise errors.InvalidArgumentError(
                "max_shard_size needs a directory, and this names a single file; drop the suffix"
            )
        chosen.check(contents)
    except errors.InvalidArgumentError as error:
        raise type(error)(f"cannot save {uri}: {error}") from None
    if chosen is not _DIRECTORY:
        targets.create_directory(filesystem, uris.parent(uri), options.durable)
    chosen.write(filesystem, uri, contents, options)


def _choose(filesystem: FileSystem, uri: str, format: str | None, options: SaveOptions) -> _Format:
    known = ", ".join(map(repr, _FORMATS))
    if format is not None and format not in _FORMATS:
        raise errors.InvalidArgumentError(f"format must be one of {known}, not {format!r}")
    suffix = "" if uri.endswith("/") else posixpath.splitext("_" + uris.basename(uri))[1].lower()
    promised = _SUFFIXES.get(suffix)
    if promised and format not in (None, promised):
        raise errors.InvalidArgumentError(f"cannot save {uri} as {format}: it ends in {suffix}")
    if suffix in _FOREIGN_SUFFIXES or (suffix in _VAGUE_SUFFIXES and format is None):
        raise errors.InvalidArgumentError(
            f"cannot save {uri}: {suffix} promises a format that tensorquay does not write; "
            f"use {', '.join(_SUFFIXES)}, or no suffix for a directory"
        )
    if promised:
        return _FORMATS[promised]
    if format is None or (
        format == "safetensors"
        and (
            uri.endswith("/")
            or options.max_shard_size is not None
            or targets.holds_file(filesystem, uris.join(uri, INDEX_NAME))
        )
    ):
        return _DIRECTORY
    return _FORMATS[format]
