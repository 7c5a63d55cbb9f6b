"""Choosing the format that a URI asks for, and writing a checkpoint in it."""

from __future__ import annotations

import contextlib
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


DIRECTORY = _Format(safetensors.check, write_directory, shards=True)
_CONFLICT_RETRIES = 2  # the store has dropped the parts, and only we still have their data
_SUFFIXES = {".safetensors": "safetensors", ".index": "tensorflow", ".npy": "npy", ".npz": "npz"}

# Each promises a format that we do not write.
_FOREIGN_SUFFIXES = {
    *(".pt", ".pth", ".pkl", ".pickle", ".h5", ".hdf5", ".keras", ".gguf", ".onnx"),
    *(".pb", ".tflite", ".msgpack", ".json", ".zip", ".tar", ".gz"),
}
# Each is used for several formats, so a caller who names the format may have it.
_VAGUE_SUFFIXES = frozenset({".bin", ".ckpt"})


def format_for(uri: uris.UriLike, format: str | None = None) -> str:
    """The format that a save to `uri` writes, told without I/O. A directory is "safetensors"."""
    uri = uris.as_uri(uri)
    if format is not None and format not in _SUFFIXES.values():
        known = ", ".join(map(repr, _SUFFIXES.values()))
        raise errors.InvalidArgumentError(f"format must be one of {known}, not {format!r}")
    suffix = _suffix(uri)
    promised = _SUFFIXES.get(suffix)
    if promised and format not in (None, promised):
        raise errors.InvalidArgumentError(f"cannot save {uri} as {format}: it ends in {suffix}")
    if suffix in _FOREIGN_SUFFIXES or (suffix in _VAGUE_SUFFIXES and format is None):
        raise errors.InvalidArgumentError(
            f"cannot save {uri}: {suffix} promises a format that tensorquay does not write; "
            "use .safetensors, .npy, .npz, no suffix for a directory, or format='tensorflow'"
        )
    return promised or format or "safetensors"


def choose_format(
    uri: str, contents: Contents, options: SaveOptions, format: str | None = None
) -> _Format:
    """The writer for a save, or the refusal of it. Nothing is written."""
    name = format_for(uri, format)
    if name == "safetensors" and _is_directory(get_filesystem(uri), uri, format, options):
        chosen = DIRECTORY
    else:
        chosen = _load(name)
    try:
        if options.max_shard_size is not None and not chosen.shards:
            raise errors.InvalidArgumentError(
                "max_shard_size needs a directory, and this names a single file; drop the suffix"
            )
        if options.compress and name != "npz":
            raise errors.InvalidArgumentError(f"only an .npz can be compressed, and this is {name}")
        if uri.endswith("/") and chosen is not DIRECTORY:
            raise errors.InvalidArgumentError(
                f"format={name!r} takes the name of a file or a prefix, not of a directory"
            )
        chosen.check(contents)
    except errors.InvalidArgumentError as error:
        raise type(error)(f"cannot save {uri}: {error}") from None
    return chosen


def write_checkpoint(
    uri: uris.UriLike, contents: Contents, options: SaveOptions, format: str | None = None
) -> None:
    """Writes `contents` atomically, in `format` or the one that the suffix names."""
    uri = uris.as_uri(uri)
    filesystem = get_filesystem(uri)
    chosen = choose_format(uri, contents, options, format)
    if chosen is not DIRECTORY:
        targets.create_directory(filesystem, uris.parent(uri), options.durable)
    for _ in range(0 if chosen.shards else _CONFLICT_RETRIES):  # nobody races a shard's name
        with contextlib.suppress(errors.WriteConflictError):
            chosen.write(filesystem, uri, contents, options)
            return
    chosen.write(filesystem, uri, contents, options)


def _suffix(uri: str) -> str:
    return "" if uri.endswith("/") else posixpath.splitext("_" + uris.basename(uri))[1].lower()


def _is_directory(
    filesystem: FileSystem, uri: str, format: str | None, options: SaveOptions
) -> bool:
    return _suffix(uri) not in _SUFFIXES and (
        format is None
        or uri.endswith("/")
        or options.max_shard_size is not None
        or targets.holds_file(filesystem, uris.join(uri, INDEX_NAME))
    )


def _load(name: str) -> _Format:
    """The writer of a format, which this imports."""
    if name == "safetensors":
        return _Format(safetensors.check, safetensors.write_file)
    if name == "tensorflow":
        from tensorquay.formats.tensorflow import writing as tensorflow

        return _Format(tensorflow.check, tensorflow.write_bundle, shards=True)
    from tensorquay.formats.numpy import writing as numpy

    if name == "npy":
        return _Format(numpy.check_npy, numpy.write_npy)
    return _Format(numpy.check_npz, numpy.write_npz)
