"""Finding the file that a URI stands for: itself, one in a directory, or a TensorFlow index."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Iterable

from tensorquay import errors
from tensorquay.filesystems import FileSystem, RandomAccessFile, uris
from tensorquay.formats import impostors, targets
from tensorquay.formats.description import HEAD_OPTIONS
from tensorquay.formats.directory.index import INDEX_NAME, SINGLE_FILE_NAME
from tensorquay.formats.directory.runs import step_name, step_number
from tensorquay.formats.tensorflow import names as tensorflow
from tensorquay.text import listing, quote

_FILE_NAME = re.compile(r".*\.[A-Za-z]{2,}")
_ONE_OF_MANY = re.compile(r".*-\d+-of-\d+(\.\w+)?")
_FIRST_OF_V1 = re.compile(r".*(?<!\.data)-00000-of-\d{5}")
_ALL_OF_V1 = re.compile(r"-\?{5}-of-\d{5}$")  # how a sharded V1 Saver names what it saved
_ABSOLUTE = re.compile(r"/|[A-Za-z][\w+.-]*:/")  # from the root, a drive or a scheme
_ABSENT = (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError)

_USUAL_NAMES = (SINGLE_FILE_NAME, INDEX_NAME)
_OTHERS_NAMES = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
    *(tensorflow.SAVED_MODEL_INDEX, tensorflow.STATE_NAME),
)
# A lone optimizer.pt is not the directory's checkpoint, so these are only pointed out.
_LOADABLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz")
_STATE_SIZE = 64 << 10  # the latest checkpoint's path comes first, and paths are far shorter


def open_main_file(filesystem: FileSystem, uri: str) -> RandomAccessFile:
    """Opens the file that describes the checkpoint at `uri`.

    A file of that name, or a checkpoint in a directory of that name, comes before a prefix.
    """
    if (prefix := tensorflow.prefix_of_data_file(uri)) and (
        file := _open_prefix(filesystem, prefix)
    ):
        return file  # a data file could start with anything, so only its name tells
    index_uri = uris.join(uri, INDEX_NAME)
    # The name only decides which to try first, to save a round trip.
    order = (uri, index_uri) if _FILE_NAME.fullmatch(uris.basename(uri)) else (index_uri, uri)
    failures: dict[str, errors.Error] = {}
    for candidate in order:
        try:
            return filesystem.open_read(candidate, HEAD_OPTIONS)
        except _ABSENT as error:
            failures[candidate] = error
    failure, name = failures[uri], None
    if isinstance(failures[index_uri], errors.PermissionDeniedError):
        name = _probe(filesystem, uri, (SINGLE_FILE_NAME, *_OTHERS_NAMES))
        if not isinstance(failure, errors.PermissionDeniedError):
            failure = failures[index_uri]
    elif isinstance(failure, errors.IsDirectoryError) or (
        type(failure) is errors.FailedPreconditionError and filesystem.is_directory(uri)  # a plugin
    ):
        try:
            name = _find_in_directory(filesystem, uri)
        except errors.NotFoundError as error:
            failure = error
    if name:
        return filesystem.open_read(uris.join(uri, name), HEAD_OPTIONS)
    # A file that exists but cannot be read must not give way to an older checkpoint.
    unreadable = isinstance(failure, errors.PermissionDeniedError)
    if not (unreadable and targets.holds_file(filesystem, uri)) and (
        file := _open_prefix(filesystem, uri, strict=not unreadable)
    ):
        return file
    if isinstance(failure, errors.NotFoundError) and (file := _open_v1_prefix(filesystem, uri)):
        return file
    raise failure


def open_latest(filesystem: FileSystem, state: RandomAccessFile) -> RandomAccessFile:
    """Opens the checkpoint that TensorFlow's ``checkpoint`` file names.

    The path in it may be absolute, and then still names the original in a copy of the directory.
    So only the directory of `state` is looked in.
    """
    path = tensorflow.latest_prefix(state.read(0, _STATE_SIZE))
    if not path or "\0" in path:
        raise errors.DataLossError(f"{state.uri} is damaged: it names no checkpoint")
    directory = uris.parent(state.uri)
    for spelling in dict.fromkeys([path, path.replace("\\", "/")]):  # the second is from Windows
        relative = spelling.removeprefix(uris.join(directory, ""))
        relative = relative.removeprefix(uris.join(filesystem.canonical(directory), ""))
        if _ABSOLUTE.match(relative) or ".." in re.split(r"[/\\]", relative):
            relative = uris.basename(relative)
        prefix = uris.join(directory, posixpath.normpath(relative))
        if file := _open_prefix(filesystem, prefix):
            return file
    with contextlib.suppress(*_ABSENT, errors.InvalidArgumentError):
        return filesystem.open_read(prefix, HEAD_OPTIONS)  # a V1 checkpoint has no index
    if file := _open_v1_prefix(filesystem, prefix):
        return file
    raise errors.DataLossError(
        f"{state.uri} names the checkpoint {quote(path)}, which is not in its directory; "
        "load a checkpoint by its prefix"
    )


def is_table(file: RandomAccessFile) -> bool:
    """Whether `file` ends as a TensorFlow index does, or a V1 checkpoint."""
    size = len(tensorflow.TABLE_MARK)
    return file.read(max(file.size - size, 0), size) == tensorflow.TABLE_MARK


def is_taken(filesystem: FileSystem, uri: str) -> bool:
    """Whether `open_main_file` would stop short of taking `uri` for a prefix."""
    if targets.holds_file(filesystem, uri):
        return True
    try:
        _find_in_directory(filesystem, uri)
    except (errors.NotFoundError, errors.NotDirectoryError):
        return False
    except errors.PermissionDeniedError:
        return _probe(filesystem, uri, (*_USUAL_NAMES, *_OTHERS_NAMES)) is not None
    except (errors.FailedPreconditionError, errors.UnimplementedError):
        return filesystem.is_directory(uri)  # of several checkpoints, or of another format
    return True


def _open_prefix(
    filesystem: FileSystem, prefix: str, strict: bool = True
) -> RandomAccessFile | None:
    """The index of the bundle at `prefix`. Unless `strict`, one that is denied counts as absent."""
    try:
        if not prefix.endswith("/"):
            return filesystem.open_read(prefix + tensorflow.INDEX_SUFFIX, HEAD_OPTIONS)
    except (*_ABSENT, errors.InvalidArgumentError) as error:  # the last, for a name too long
        if strict and isinstance(error, errors.PermissionDeniedError):
            raise
    return None


def _open_v1_prefix(filesystem: FileSystem, prefix: str) -> RandomAccessFile | None:
    """The first shard of a TensorFlow V1 checkpoint, so that the error can name that format."""
    directory, name = uris.parent(prefix), _ALL_OF_V1.sub("", uris.basename(prefix))
    with contextlib.suppress(errors.Error):  # it only improves the wording of a failure
        names = filesystem.list_names(directory, prefix=f"{name}-00000-of-")
        if first := _first_of_v1(filesystem, directory, names):
            return filesystem.open_read(uris.join(directory, first), HEAD_OPTIONS)
    return None


def _first_of_v1(filesystem: FileSystem, directory: str, names: Iterable[str]) -> str | None:
    if first := next(filter(_FIRST_OF_V1.fullmatch, names), None):  # a data set may be named so too
        with filesystem.open_read(uris.join(directory, first)) as file:
            return first if is_table(file) else None
    return None


def _probe(filesystem: FileSystem, uri: str, names: Iterable[str]) -> str | None:
    """The first of `names` in a directory that may not be listed."""
    return next((n for n in names if targets.holds_file(filesystem, uris.join(uri, n))), None)


def _find_in_directory(filesystem: FileSystem, uri: str) -> str:
    """The one file that a directory offers as its checkpoint."""
    entries = list(filesystem.list_dir(uri))
    names = sorted(entry.name for entry in entries if not entry.stat.is_directory)
    for usual in _USUAL_NAMES:  # the index, if a commit has only just landed
        if usual in names:
            return usual
    whole = [name for name in names if not (_ONE_OF_MANY.fullmatch(name) or name.startswith("."))]
    found = [n for n in whole if n.lower().endswith((".safetensors", ".safetensors.index.json"))]
    if not found:
        if error := impostors.diagnose_directory(uri, names):
            raise error
        if any(entry.name == "variables" for entry in entries):
            names += filter(None, [_probe(filesystem, uri, (tensorflow.SAVED_MODEL_INDEX,))])
        found = [name for name in _OTHERS_NAMES if name in names][:1]
    if not found:
        prefixes = set(map(tensorflow.prefix_of_data_file, names))
        indexes = {f"{prefix}{tensorflow.INDEX_SUFFIX}" for prefix in prefixes if prefix}
        found = [name for name in whole if name in indexes]
    if len(found) > 1:
        raise errors.FailedPreconditionError(
            f"{uri} holds several checkpoints; load one by name: {listing(found)}"
        )
    if found:
        return found[0]
    if first := _first_of_v1(filesystem, uri, names):
        return first
    if steps := [step for entry in entries if (step := step_number(entry.name)) is not None]:
        raise _run_of_steps(filesystem, uri, steps)
    raise _no_checkpoint(uri, names)


def _run_of_steps(filesystem: FileSystem, uri: str, steps: list[int]) -> errors.Error:
    records = (f"{step_name(step)}/{INDEX_NAME}" for step in sorted(steps, reverse=True))
    if (latest := _probe(filesystem, uri, records)) is None:
        return errors.NotFoundError(f"{uri} is a training run in which no save has finished")
    return errors.NotFoundError(
        f"{uri} is a training run, not one checkpoint; name a step, such as its latest, "
        f"{uris.parent(uris.join(uri, latest))}. `tensorquay checkpoints` lists them, and "
        "CheckpointManager.restore loads one"
    )


def _no_checkpoint(uri: str, names: list[str]) -> errors.Error:
    shards = [name for name in names if _ONE_OF_MANY.fullmatch(name)]
    loadable = [name for name in names if name.lower().endswith(_LOADABLE_SUFFIXES)]
    why = ""
    if any(name.endswith(".safetensors") for name in shards):
        why = f": it has shards but no {INDEX_NAME}, so no save finished"
    elif any(name.endswith(".bin") or tensorflow.prefix_of_data_file(name) for name in shards):
        why = ": it has shards but no index, so no save finished"
    elif loadable:
        why = f" under a usual name; load a file by its own: {listing(loadable, 5)}"
    elif error := impostors.diagnose_files(uri, names):
        return error
    return errors.NotFoundError(f"the directory {uri} holds no checkpoint{why}")
