"""The adapter's operations.

It uses only fsspec's single-file calls, since the others expand ``*`` and ``[`` in a name, and
never its ``exists``, ``isdir`` or ``walk``, which swallow failures.
"""

from __future__ import annotations

import contextlib
import datetime
import posixpath
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorquay import errors
from tensorquay.filesystems import uris
from tensorquay.filesystems.contract import FileSystem, delete_each, examining_root
from tensorquay.filesystems.fsspec_adapter import web
from tensorquay.filesystems.fsspec_adapter.connections import Connections
from tensorquay.filesystems.fsspec_adapter.failures import reporting
from tensorquay.filesystems.fsspec_adapter.spool import Spool
from tensorquay.filesystems.handles import RandomAccessFile, WritableFile
from tensorquay.filesystems.records import Entry, FileStat, ReadOptions, WriteOptions

_Info = Mapping[str, Any]

# Each backend has its own words for these.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "sha")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")


class FsspecFileSystem(FileSystem):
    """A filesystem served by fsspec: a protocol with its options, or an instance.

    It can be registered under any scheme. A write is spooled on this machine and uploaded on
    `close`, so one that is given up never reaches the store. Create-only is never atomic.
    `capabilities` says what else this backend can promise.
    """

    def __init__(self, backend: str | Any, /, **storage_options: Any) -> None:
        self._connections = Connections(backend, storage_options)
        self._profile = self._connections.profile
        self.capabilities = self._profile.capabilities

    def open_read(self, uri: str, options: ReadOptions = ReadOptions()) -> RandomAccessFile:
        if self._profile.web:
            return web.WebReader(self._connections, uri, options.prefetch)
        return _Reader(self, uri, self._file_info("read", uri), options)

    def open_write(self, uri: str, options: WriteOptions = WriteOptions()) -> WritableFile:
        self._refuse_on_the_web("write", uri)
        if options.exclusive:
            warnings.warn(
                f"fsspec has no atomic create: {uri} needs a single writer",
                RuntimeWarning,
                stacklevel=2,
            )
        self._check_target(uri, options.exclusive)
        return _Writer(self, uri, options)

    def stat(self, uri: str) -> FileStat:
        if self._profile.web:
            return web.stat(self._connections, uri)
        return _describe(self._info("stat", uri))

    def list_dir(self, uri: str, *, prefix: str = "") -> Iterator[Entry]:
        self._refuse_on_the_web("list", uri)
        with self._connections.using("list", uri) as (backend, path):
            backend.invalidate_cache()
            found = backend.ls(path, detail=True)
        entries: dict[str, Entry] = {}
        for info in found:
            # A file lists as itself, and so does a directory's marker.
            if info["name"].strip("/") != path.strip("/"):
                name = info["name"].rstrip("/").rpartition("/")[2]
                entries.setdefault(name, Entry(name, _describe(info), is_link=_is_link(info)))
        if not entries and not self.stat(uri).is_directory:
            raise errors.NotDirectoryError(f"cannot list {uri}: it is not a directory")
        return (entry for name, entry in entries.items() if name and name.startswith(prefix))

    def delete_file(self, uri: str) -> None:
        self._refuse_on_the_web("delete", uri)
        if not self._is_link(uri):
            self._file_info("delete", uri)  # object stores would report success
        self._unlink(uri)

    def _delete_found(self, files: Sequence[str]) -> None:
        """With no look at each file, which on some backends lists its whole directory."""
        delete_each(self._unlink, files, self.capabilities)

    def _unlink(self, uri: str) -> None:
        from fsspec.asyn import AsyncFileSystem

        with self._connections.using("delete", uri) as (backend, path):
            # Without a call for one file, fsspec falls back on the one that expands patterns.
            if getattr(type(backend), "_rm_file", None) is not AsyncFileSystem._rm_file:
                with contextlib.suppress(NotImplementedError):
                    backend.rm_file(path)
                    return
            if set("*?[") & set(path):
                raise errors.UnimplementedError(
                    f"cannot delete {uri}: its fsspec backend would take the name as a pattern"
                )
            backend.rm(path)

    def create_dir(self, uri: str) -> None:
        self._refuse_on_the_web("create the directory", uri)
        if self.exists(uri):
            raise errors.AlreadyExistsError(f"cannot create the directory {uri}: it exists")
        if self.capabilities.empty_directories:
            with self._connections.using("create the directory", uri) as (backend, path):
                backend.mkdir(path, create_parents=False)

    def delete_dir(self, uri: str) -> None:
        if any(True for _ in self.list_dir(uri)):
            raise errors.FailedPreconditionError(f"cannot delete {uri}: it is not empty")
        with self._connections.using("delete the directory", uri) as (backend, path):
            if not self._profile.object_store:
                backend.rmdir(path)
            elif "/" in path.strip("/"):  # a marker; a bucket is not ours to delete
                backend.rm_file(f"{path}/")

    def canonical(self, uri: str) -> str:
        carried, path = self._connections.locate(uri)
        if self.capabilities.real_directories:
            path = posixpath.normpath(path)
        return f"{carried.get('host', '')}:{carried.get('port', '')}/{path.strip('/')}".rstrip("/")

    def delete_tree(self, uri: str) -> None:
        with examining_root(uri):
            is_link = self._is_link(uri)
        if is_link:
            self.delete_files([uri])
        else:
            super().delete_tree(uri)

    def copy_file(self, source: str, target: str) -> None:
        if not (self._profile.object_store and self._on_one_host(source, target)):
            super().copy_file(source, target)
            return
        self._file_info("copy", source)
        if self.canonical(source) != self.canonical(target):
            self._check_target(target, exclusive=False)
            with self._connections.using(f"copy {source} to", target) as (backend, path):
                backend.cp_file(self._connections.locate(source)[1], path)

    def rename_file(self, source: str, target: str) -> None:
        old, new = self.canonical(source), self.canonical(target)
        if old != new and self._profile.native_rename and self._on_one_host(source, target):
            self._file_info("move", source)
            self._check_target(target, exclusive=False)
            with self._connections.using(f"move {source} to", target) as (backend, path):
                backend.mv(self._connections.locate(source)[1], path)
        else:
            super().rename_file(source, target)

    def _info(self, operation: str, uri: str) -> _Info:
        with self._connections.using(operation, uri) as (backend, path):
            backend.invalidate_cache()
            info: _Info = backend.info(path)
        if uri.endswith("/") and info["type"] != "directory":
            raise errors.NotDirectoryError(f"cannot {operation} {uri}: it is not a directory")
        return info

    def _file_info(self, operation: str, uri: str) -> _Info:
        info = self._info(operation, uri)
        if info["type"] == "directory":
            raise errors.IsDirectoryError(f"cannot {operation} {uri}: it is a directory")
        return info

    def _is_link(self, uri: str) -> bool:
        if self.capabilities.real_directories:
            with contextlib.suppress(errors.NotFoundError, errors.NotDirectoryError):
                return _is_link(self._info("stat", uri))
        return False

    def _on_one_host(self, first: str, second: str) -> bool:
        return self._connections.locate(first)[0] == self._connections.locate(second)[0]

    def _refuse_on_the_web(self, operation: str, uri: str) -> None:
        if self._profile.web:
            raise errors.UnimplementedError(
                f"cannot {operation} {uri}: HTTP only serves reads of files whose names are known"
            )

    def _check_target(self, uri: str, exclusive: bool) -> None:
        stat = self._stat_or_none(uri) if exclusive or not self._profile.object_store else None
        if uri.endswith("/") or (stat and stat.is_directory):
            raise errors.IsDirectoryError(f"cannot write {uri}: it is a directory")
        if stat and exclusive:
            raise errors.AlreadyExistsError(f"cannot create {uri}: it exists")
        needs_parent = self.capabilities.real_directories and not stat
        if needs_parent and self._info(f"write {uri} in", uris.parent(uri))["type"] != "directory":
            raise errors.NotDirectoryError(f"cannot write {uri}: its parent is a file")

    def _upload(self, uri: str, spool: Spool) -> None:
        def send(destination: str) -> None:
            if spool.path:
                backend.put_file(spool.path, destination)
            else:
                backend.pipe_file(destination, spool.read(0, spool.size))

        with self._connections.using("write", uri) as (backend, path):
            if self._profile.native_rename:
                directory, name = posixpath.split(path)
                staging = posixpath.join(directory, uris.staging_name(name))
                try:
                    send(staging)
                    backend.mv(staging, path)
                except BaseException:
                    with contextlib.suppress(Exception):
                        backend.rm_file(staging)
                    raise
                return
            try:
                send(path)
            except FileNotFoundError:
                if self._profile.object_store or self.capabilities.real_directories:
                    raise
                backend.makedirs(backend._parent(path), exist_ok=True)  # real ones after all
                send(path)
            except FileExistsError as cause:  # how the memory backend says it
                raise errors.NotDirectoryError(f"cannot write {uri}: a parent is a file") from cause


class _Reader(RandomAccessFile):
    """fsspec has no conditional read, so each read is followed by a look at the file."""

    def __init__(
        self, filesystem: FsspecFileSystem, uri: str, info: _Info, options: ReadOptions
    ) -> None:
        if info.get("size") is None:
            raise errors.UnimplementedError(f"cannot read {uri}: its backend does not give a size")
        super().__init__(uri, info["size"], _version(info))
        self._filesystem = filesystem
        self._options = options
        self._mtime_ns = _describe(info).mtime_ns

    def _read(self, offset: int, buffer: memoryview) -> int:
        with self._filesystem._connections.using("read", self.uri) as (backend, path):
            data = backend.cat_file(path, start=offset, end=offset + len(buffer))
        info = self._filesystem._file_info("read", self.uri)
        now = _describe(info)
        changed = (now.size, now.mtime_ns, _version(info)) != (
            self.size,
            self._mtime_ns,
            self.version,
        )
        in_place = self._filesystem.capabilities.real_directories
        if changed and not (self._options.allow_growth and in_place and now.size > self.size):
            raise errors.AbortedError(f"cannot read {self.uri}: it changed after it was opened")
        if len(data) > len(buffer):
            raise errors.DataLossError(
                f"cannot read {self.uri}: its backend sent {len(data)} bytes "
                f"for a range of {len(buffer)}"
            )
        buffer[: len(data)] = data
        return len(data)


class _Writer(WritableFile):
    def __init__(self, filesystem: FsspecFileSystem, uri: str, options: WriteOptions) -> None:
        self._filesystem = filesystem
        # The memory backend publishes a file as it is opened, unless it gets all of it at once.
        self._spool = Spool(spill=filesystem._connections.protocol != "memory")
        super().__init__(uri, options)
        self._or_abort(self._write, memoryview(bytes(options.head)))

    def _write(self, data: memoryview) -> None:
        with reporting("spool, in the temporary directory,", self.uri):
            self._spool.write(self._spool.size, data)

    def _write_head(self, data: memoryview) -> None:
        with reporting("spool, in the temporary directory,", self.uri):
            self._spool.write(0, data)

    def _publish(self) -> None:
        self._filesystem._check_target(self.uri, self.options.exclusive)
        self._filesystem._upload(self.uri, self._spool)
        self._spool.close()

    def _discard(self) -> None:
        self._spool.close()


def _version(info: _Info) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def _is_link(info: _Info) -> bool:
    return bool(info.get("islink")) or info["type"] == "link"


def _describe(info: _Info) -> FileStat:
    moment = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
    if isinstance(moment, str):
        with contextlib.suppress(ValueError):
            moment = datetime.datetime.fromisoformat(moment)
    if isinstance(moment, datetime.datetime):
        moment = moment.timestamp()
    mtime_ns = int(moment * 1e9) if isinstance(moment, int | float) else 0
    if info["type"] == "directory":
        return FileStat(0, mtime_ns, is_directory=True)
    return FileStat(info.get("size") or 0, mtime_ns)
