"""Any fsspec filesystem as one of ours."""

from tensorquay.filesystems.fsspec_adapter.filesystem import FsspecFileSystem

__all__ = ["FsspecFileSystem"]
