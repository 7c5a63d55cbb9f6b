"""Where a scheme's filesystem comes from when nobody has registered one."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorquay import filesystems
from tensorquay.filesystems import FileSystem


@functools.cache
def _memory() -> FileSystem:
    return filesystems.MemoryFileSystem()  # one tree, under two names


BUILT_IN: dict[str, Callable[[], FileSystem]] = {
    "file": lambda: filesystems.LocalFileSystem(),
    "mem": _memory,
    "ram": _memory,
    "s3": lambda: filesystems.S3FileSystem(),
    "s3a": lambda: filesystems.S3FileSystem(),
}


def find(scheme: str) -> tuple[Callable[[], FileSystem], str] | None:
    """A factory for `scheme` and a description of its origin, if anything serves it."""
    return (BUILT_IN[scheme], "built in") if scheme in BUILT_IN else None
