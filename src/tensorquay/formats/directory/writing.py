"""Writing a checkpoint directory: new shards, then the record, and only then the old shards go."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from tensorquay.filesystems import FileSystem, uris
from tensorquay.formats.contents import Contents, OutgoingTensor, SaveOptions
from tensorquay.formats.directory import index as indexes
from tensorquay.formats.directory.claims import Claim, Commit
from tensorquay.formats.directory.index import Index
from tensorquay.formats.directory.removal import discard
from tensorquay.formats.safetensors.writing import Written, distinct_tensors, write_file
from tensorquay.threads import parallel_map

DEFAULT_SHARD_SIZE = 4 << 30  # under the 5 GB that S3 copies in one call
_LANES = 4  # shards written at once; each may have parallel uploads of its own


def write_directory(
    filesystem: FileSystem,
    uri: str,
    contents: Contents,
    options: SaveOptions,
    claim: AbstractContextManager[Commit] | None = None,
) -> None:
    """Creates or replaces the checkpoint in `uri`. At every moment the old or the new one loads.

    `claim` stands in for a plain `Claim`.
    """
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
    with claim or Claim(filesystem, uri, options) as commit:
        commit(replace(index, shards=write_shards(filesystem, uri, groups, contents, options)))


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
