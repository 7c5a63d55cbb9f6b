"""Writing a checkpoint directory: new shards, then the record, and only then the old shards go."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorquay import errors
from tensorquay.filesystems import FileSystem, uris
from tensorquay.formats import targets
from tensorquay.formats.contents import Contents, OutgoingTensor, SaveOptions
from tensorquay.formats.directory import index as indexes
from tensorquay.formats.directory.index import INDEX_NAME, SINGLE_FILE_NAME, Index
from tensorquay.formats.safetensors.writing import Written, distinct_tensors, write_file
from tensorquay.text import listing
from tensorquay.threads import parallel_map

DEFAULT_SHARD_SIZE = 4 << 30  # under the 5 GB that S3 copies in one call
_LANES = 4  # shards written at once; each may have parallel uploads of its own


def write_directory(
    filesystem: FileSystem, uri: str, contents: Contents, options: SaveOptions
) -> None:
    """Creates or replaces the checkpoint in `uri`. At every moment the old or the new one loads."""
    groups, index = plan_directory(contents, options)
    with replacing(filesystem, uri, options) as publish:
        shards = write_shards(filesystem, uri, groups, contents, options)
        publish(replace(index, shards=shards))


@contextlib.contextmanager
def replacing(
    filesystem: FileSystem, uri: str, options: SaveOptions
) -> Iterator[Callable[[Index], None]]:
    """Readies `uri` for shards, and gives what commits them. A failure leaves no new directory."""
    is_new = filesystem.capabilities.real_directories and not filesystem.is_directory(uri)
    old = prepare(filesystem, uri, options)

    def publish(index: Index) -> None:
        confirm(filesystem, uri, index.shards or {})  # collection may have taken one
        commit(filesystem, uri, index, options)
        retire(filesystem, uri, old)

    try:
        yield publish
    except BaseException:
        if is_new:
            with contextlib.suppress(errors.Error):
                remove_if_empty(filesystem, uri)
        raise


def plan_directory(
    contents: Contents, options: SaveOptions
) -> tuple[dict[str, list[OutgoingTensor]], Index]:
    """The tensors of each shard, and a record that lacks only its `shards`."""
    tensors = distinct_tensors(contents)
    groups = plan_shards(tensors, options.max_shard_size or DEFAULT_SHARD_SIZE)
    index = Index(
        {tensor.name: "" for tensor in tensors}
        | {tensor.name: name for name, group in groups.items() for tensor in group},
        sum(tensor.nbytes for tensor in tensors),
        {},
        contents.metadata,
        contents.structure,
        contents.ties,
    )
    indexes.encode(index)  # what cannot be recorded is refused before anything is written
    return groups, index


def plan_shards(tensors: Sequence[OutgoingTensor], limit: int) -> dict[str, list[OutgoingTensor]]:
    """Runs of `tensors` under fresh shard names. A tensor larger than `limit` is alone in one."""
    groups: list[list[OutgoingTensor]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    token = os.urandom(8).hex()
    return {indexes.shard_name(token, n, len(groups)): g for n, g in enumerate(groups, start=1)}


def prepare(filesystem: FileSystem, uri: str, options: SaveOptions) -> Collection[str]:
    """Makes `uri` ready for shards, or refuses it. Returns the shards of what is there now."""
    if targets.holds_file(filesystem, uri.rstrip("/")):
        kind = errors.NotDirectoryError if options.overwrite else errors.AlreadyExistsError
        raise kind(f"cannot save a checkpoint directory at {uri}: a file has that name")
    if targets.holds_file(filesystem, uris.join(uri, SINGLE_FILE_NAME)):
        raise errors.FailedPreconditionError(
            f"cannot save to {uri}: it holds {SINGLE_FILE_NAME}, which other loaders would "
            "prefer to this checkpoint; remove that file, or save to it"
        )
    try:
        old = indexes.read_from(filesystem, uri)
    except errors.PermissionDeniedError:  # how S3 says "missing" to a role that may not list
        old = None
    except errors.DataLossError:  # of no use to any tool, and its shards cannot be known
        old = Index({}, shards={})
    if old and not options.overwrite:
        raise errors.AlreadyExistsError(f"cannot save to {uri}: it holds a checkpoint")
    if old and old.shards is None:
        raise errors.FailedPreconditionError(
            f"cannot save to {uri}: it holds another tool's {INDEX_NAME}; "
            "remove that checkpoint, or choose another directory"
        )
    targets.create_directory(filesystem, uri, options.durable)
    return (old and old.shards) or ()


def write_shards(
    filesystem: FileSystem,
    uri: str,
    groups: Mapping[str, Sequence[OutgoingTensor]],
    contents: Contents,
    options: SaveOptions,
) -> dict[str, Written]:
    """Writes all of the shards or, as far as cleaning up can manage, none."""
    options = replace(options, overwrite=True)  # the names are fresh

    def write(name: str) -> Written:
        shard = replace(contents, tensors=groups[name], structure=None, ties={})
        return write_file(filesystem, uris.join(uri, name), shard, options)

    # Streamed tensors are produced one at a time, within their producer's memory budget.
    # Those that reuse blocks come from a device, through a small ring for each lane.
    streamed = any(callable(t.data) and not t.reuses_blocks for g in groups.values() for t in g)
    lanes = 1 if streamed else min(_LANES, filesystem.capabilities.concurrency)
    try:
        return dict(zip(groups, parallel_map(write, list(groups), lanes), strict=True))
    except BaseException:
        discard(filesystem, uri, groups)
        raise


def confirm(filesystem: FileSystem, uri: str, shards: Mapping[str, Written]) -> None:
    """Raises, and removes the rest, unless every one of `shards` is still there and whole."""
    try:
        try:
            found = {e.name: e.stat.size for e in filesystem.list_dir(uri) if e.name in shards}
        except (errors.PermissionDeniedError, errors.UnimplementedError):  # listing is optional
            return
        except errors.NotFoundError:
            found = {}
        if lost := [name for name, shard in shards.items() if found.get(name) != shard.size]:
            raise errors.AbortedError(
                f"{uri} was not saved: {listing(lost)} went missing before the commit"
            )
    except BaseException:
        discard(filesystem, uri, shards)
        raise


def commit(filesystem: FileSystem, uri: str, index: Index, options: SaveOptions) -> None:
    """Publishes the record. If that certainly did not happen, the shards are removed."""
    try:
        data = indexes.encode(index)
        with targets.open_writer(
            filesystem, uris.join(uri, INDEX_NAME), options, len(data)
        ) as file:
            file.append(data)
    except BaseException as failure:
        # A request that timed out or was interrupted may yet land, and would need its shards.
        undecided = not isinstance(failure, Exception) or isinstance(
            failure, errors.UnavailableError | errors.DeadlineExceededError
        )
        if not (undecided and filesystem.capabilities.remote):
            with contextlib.suppress(errors.Error):
                present = indexes.read_from(filesystem, uri)
                if present is None or present.shards != index.shards:
                    discard(filesystem, uri, index.shards or ())
                elif isinstance(failure, errors.AlreadyExistsError):
                    return  # a retry was refused because its own first attempt had landed
        raise


def remove(filesystem: FileSystem, uri: str, shards: Collection[str]) -> None:
    """Deletes a checkpoint, record first, so that no crash leaves a record without its shards."""
    filesystem.delete_files([uris.join(uri, INDEX_NAME)])
    with contextlib.suppress(errors.NotFoundError):
        filesystem.sync_dir(uri)
    _delete(filesystem, uri, shards)
    remove_if_empty(filesystem, uri)


def remove_if_empty(filesystem: FileSystem, uri: str) -> None:
    """Deletes the directory `uri`, unless something is in it."""
    # Not `real_directories`, which a native plugin has no way to declare.
    if filesystem.capabilities.empty_directories:
        with contextlib.suppress(
            errors.NotFoundError, errors.FailedPreconditionError, errors.UnimplementedError
        ):
            filesystem.delete_dir(uri)


def retire(filesystem: FileSystem, uri: str, shards: Collection[str]) -> None:
    """Deletes the shards of a record that is gone. The save has succeeded, so this only warns."""
    try:
        _delete(filesystem, uri, shards)
    except errors.Error as error:
        warnings.warn(f"{uri} was saved, but its old shards remain: {error}", stacklevel=2)


def discard(filesystem: FileSystem, uri: str, shards: Collection[str]) -> None:
    """Deletes shards that no record names, without hiding the failure that orphaned them."""
    with contextlib.suppress(errors.Error):
        _delete(filesystem, uri, shards)


def _delete(filesystem: FileSystem, uri: str, shards: Collection[str]) -> None:
    if files := [uris.join(uri, name) for name in shards if indexes.is_shard_name(name)]:
        filesystem.delete_files(files)
