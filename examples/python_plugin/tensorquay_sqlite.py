"""``sqlite://``: files as rows of one SQLite database.

It supplies the seven basic operations, and tensorquay derives the rest.
"""

import contextlib
import os
import sqlite3
import time

from tensorquay import errors
from tensorquay.filesystems import (
    Capabilities,
    Entry,
    FileStat,
    FileSystem,
    RandomAccessFile,
    ReadOptions,
    WritableFile,
    WriteOptions,
)

# A directory is a row with no data. AUTOINCREMENT never reuses an id, so an id names a version.
SCHEMA = """
CREATE TABLE IF NOT EXISTS nodes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, parent TEXT, name TEXT, mtime_ns INTEGER, data BLOB,
    UNIQUE (parent, name)
)"""


class SqliteFileSystem(FileSystem):
    """The database is `path`, or else $TENSORQUAY_SQLITE, or else ./files.sqlite."""

    capabilities = Capabilities(real_directories=True, atomic_create=True, concurrency=2)

    def __init__(self, path=None):
        self.path = os.path.abspath(path or os.environ.get("TENSORQUAY_SQLITE", "files.sqlite"))
        with self.transaction("open", self.path) as db:
            db.execute(SCHEMA)

    def open_read(self, uri, options=ReadOptions()):
        with self.transaction("read", uri) as db:
            row, stat = find(db, "read", uri, directory=False)
        return Reader(self, uri, stat.size, row)

    def open_write(self, uri, options=WriteOptions()):
        with self.transaction("write", uri) as db:
            check_target(db, uri, options.exclusive)
        return Writer(self, uri, options)

    def stat(self, uri):
        with self.transaction("stat", uri) as db:
            return find(db, "stat", uri)[1]

    def list_dir(self, uri, *, prefix=""):
        with self.transaction("list", uri) as db:
            find(db, "list", uri, directory=True)
            return iter([entry for entry in children(db, uri) if entry.name.startswith(prefix)])

    def delete_file(self, uri):
        with self.transaction("delete", uri, changes=True) as db:
            row, _ = find(db, "delete", uri, directory=False)
            db.execute("DELETE FROM nodes WHERE id = ?", [row])

    def create_dir(self, uri):
        with self.transaction("create", uri, changes=True) as db:
            if look_up(db, "create", uri):
                raise errors.AlreadyExistsError(f"cannot create {uri}: it exists")
            store(db, uri, None)

    def delete_dir(self, uri):
        with self.transaction("delete", uri, changes=True) as db:
            row, _ = find(db, "delete", uri, directory=True)
            if children(db, uri):
                raise errors.FailedPreconditionError(f"cannot delete {uri}: it is not empty")
            db.execute("DELETE FROM nodes WHERE id = ?", [row])

    def canonical(self, uri):
        # "a//b" and "a/b" are one file here. The host must know, or a move could delete it.
        return "/".join(names(uri))

    @contextlib.contextmanager
    def transaction(self, operation, uri, changes=False):
        """A connection for each call: nothing is shared by threads, forks or pickles."""
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as db, db:
                db.execute("BEGIN IMMEDIATE" if changes else "BEGIN")
                yield db
        except sqlite3.Error as cause:
            raise errors.UnknownError(f"cannot {operation} {uri}: {cause}") from cause


class Reader(RandomAccessFile):
    def __init__(self, filesystem, uri, size, row):
        super().__init__(uri, size, version=str(row))
        self.filesystem, self.row = filesystem, row

    def _read(self, offset, buffer):
        with self.filesystem.transaction("read", self.uri) as db:
            if not db.execute("SELECT 1 FROM nodes WHERE id = ?", [self.row]).fetchone():
                raise errors.AbortedError(f"cannot read {self.uri}: it changed after it was opened")
            with db.blobopen("nodes", "data", self.row, readonly=True) as blob:
                buffer[:] = blob[offset : offset + len(buffer)]
        return len(buffer)


class Writer(WritableFile):
    """Gathers the file in memory, and publishes it in one transaction."""

    def __init__(self, filesystem, uri, options):
        self.filesystem, self.data = filesystem, bytearray()
        super().__init__(uri, options)

    def _write(self, data):
        self.data += data

    def _publish(self):
        with self.filesystem.transaction("write", self.uri, changes=True) as db:
            check_target(db, self.uri, self.options.exclusive)
            store(db, self.uri, self.data)
        self._discard()

    def _discard(self):
        self.data = bytearray()


def names(uri):
    return [name for name in uri.partition("://")[2].split("/") if name]


def look_up(db, operation, uri):
    """The row and the `FileStat` of `uri`, or None. Its parent must be a directory."""
    found, path = (0, FileStat(is_directory=True)), names(uri)
    for depth, name in enumerate(path):
        if found is None:
            raise errors.NotFoundError(f"cannot {operation} {uri}: its parent does not exist")
        if not found[1].is_directory:
            raise errors.FailedPreconditionError(f"cannot {operation} {uri}: a parent is a file")
        query = "SELECT id, length(data), mtime_ns FROM nodes WHERE parent = ? AND name = ?"
        row = db.execute(query, ["/".join(path[:depth]), name]).fetchone()
        found = row and (row[0], describe(*row[1:]))
    return found


def find(db, operation, uri, directory=None):
    found = look_up(db, operation, uri)
    if found is None:
        raise errors.NotFoundError(f"cannot {operation} {uri}: no such file or directory")
    if directory is not None and found[1].is_directory != directory:
        kind = "not a directory" if directory else "a directory"
        raise errors.FailedPreconditionError(f"cannot {operation} {uri}: it is {kind}")
    return found


def check_target(db, uri, exclusive):
    found = look_up(db, "write", uri)
    if found and found[1].is_directory:
        raise errors.FailedPreconditionError(f"cannot write {uri}: it is a directory")
    if found and exclusive:
        raise errors.AlreadyExistsError(f"cannot create {uri}: it exists")


def children(db, uri):
    query = "SELECT name, length(data), mtime_ns FROM nodes WHERE parent = ?"
    return [Entry(row[0], describe(*row[1:])) for row in db.execute(query, ["/".join(names(uri))])]


def store(db, uri, data):
    *parent, name = names(uri)
    query = "REPLACE INTO nodes (parent, name, mtime_ns, data) VALUES (?, ?, ?, ?)"
    db.execute(query, ["/".join(parent), name, time.time_ns(), data])


def describe(size, mtime_ns):
    return FileStat(size or 0, mtime_ns, is_directory=size is None)
