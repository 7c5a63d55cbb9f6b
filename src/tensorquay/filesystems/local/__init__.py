"""Bare paths and ``file://``: the local disk, on POSIX systems."""

from tensorquay.filesystems.local.filesystem import LocalFileSystem

__all__ = ["LocalFileSystem"]
