"""Writing one step, in stages that different processes may run.

One process holds a `Claim` on the step and commits it. Any number write shards while it is held.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Self

from tensorquay import errors
from tensorquay.checkpoint.manager.leases import Clock, Lease
from tensorquay.filesystems import FileSystem, uris
from tensorquay.formats import targets
from tensorquay.formats.contents import Contents, SaveOptions
from tensorquay.formats.directory import index as indexes
from tensorquay.formats.directory import writing as directories
from tensorquay.formats.directory.index import Index


def write_part(filesystem: FileSystem, uri: str, contents: Contents, options: SaveOptions) -> Index:
    """Writes `contents` as shards in a claimed step, and returns the record that describes them."""
    groups, index = directories.plan_directory(contents, options)
    shards = directories.write_shards(filesystem, uri, groups, contents, options)
    return replace(index, shards=shards)


class Claim:
    """A step's directory, kept from collection for the length of a ``with`` block.

    It does not keep other writers out. Without `options.overwrite`, the first to commit wins.
    """

    def __init__(
        self, filesystem: FileSystem, uri: str, options: SaveOptions, term: float, clock: Clock
    ) -> None:
        self._filesystem = filesystem
        self._uri = uri
        self._options = options
        self._lease = Lease(filesystem, uri, term, clock)
        self._replaced: Collection[str] = ()

    def __enter__(self) -> Self:
        self._replaced = directories.prepare(self._filesystem, self._uri, self._options)
        try:
            try:
                self._lease.acquire()
            except errors.NotFoundError:  # another process has tidied the empty directory away
                targets.create_directory(self._filesystem, self._uri, self._options.durable)
                self._lease.acquire()
        except BaseException as failure:
            self.__exit__(type(failure))
            raise
        return self

    def commit(self, index: Index, precondition: Callable[[], None]) -> None:
        """Makes the step visible, if its shards are all there and collection cannot take them.

        `precondition` may raise to call it off. Shards that will never be committed are removed.
        """
        filesystem, uri, shards = self._filesystem, self._uri, index.shards or {}
        try:
            precondition()
            if not self._lease.is_held():
                raise self._revoked()
            if self._options.durable:  # a killed save may have made these and not synced them
                filesystem.sync_dir(uris.parent(uri))
                with contextlib.suppress(errors.PermissionDeniedError):
                    filesystem.sync_dir(uris.parent(uris.parent(uri)))
        except BaseException:
            directories.discard(filesystem, uri, shards)
            raise
        directories.confirm(filesystem, uri, shards)
        try:
            directories.commit(filesystem, uri, index, self._options)
        except errors.AlreadyExistsError:
            raise errors.AlreadyExistsError(
                f"cannot save {uri}: another writer committed this step first"
            ) from None
        # Collection deletes a lease and then reads the record; we do the reverse. So if the lease
        # is still here, every collector will see the record. If not, one may be deleting shards.
        if not self._lease.is_held():
            present = indexes.read_from(filesystem, uri)
            if present and present.shards == shards:
                directories.remove(filesystem, uri, shards)
            raise self._revoked()
        directories.retire(filesystem, uri, self._replaced)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._lease.release()
        if kind is not None:
            with contextlib.suppress(errors.Error):
                directories.remove_if_empty(self._filesystem, self._uri)

    def _revoked(self) -> errors.Error:
        return errors.AbortedError(
            f"{self._uri} was not saved: this writer stalled until its lease ran out, "
            "and its files may have been collected; save again"
        )
