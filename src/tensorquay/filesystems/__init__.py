"""The storage contract, and the backends that are built in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorquay.filesystems.contract import FileSystem
from tensorquay.filesystems.handles import RandomAccessFile, ReadOnlyMemoryRegion, WritableFile
from tensorquay.filesystems.records import (
    Capabilities,
    Entry,
    FileStat,
    ReadOptions,
    StagedWrite,
    WriteOptions,
)
from tensorquay.filesystems.wrapper import FileSystemWrapper
from tensorquay.lazy import lazy_exports

if TYPE_CHECKING:
    from tensorquay.filesystems.local import LocalFileSystem
    from tensorquay.filesystems.memory import MemoryFileSystem
    from tensorquay.filesystems.s3 import S3FileSystem

__all__ = [
    "Capabilities",
    "Entry",
    "FileStat",
    "FileSystem",
    "FileSystemWrapper",
    "LocalFileSystem",
    "MemoryFileSystem",
    "RandomAccessFile",
    "ReadOnlyMemoryRegion",
    "ReadOptions",
    "S3FileSystem",
    "StagedWrite",
    "WritableFile",
    "WriteOptions",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__, LocalFileSystem="local", MemoryFileSystem="memory", S3FileSystem="s3"
    )
