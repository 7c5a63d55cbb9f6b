"""Handing our filesystems to fsspec's users: as an object, or under a protocol."""

from __future__ import annotations

from typing import Any

import fsspec
from fsspec.registry import known_implementations, registry

from tensorquay import errors
from tensorquay.filesystems import FileSystem
from tensorquay.integrations.fsspec.filesystem import bind


def as_fsspec(filesystem: str | FileSystem) -> Any:
    """An fsspec filesystem over one of our schemes, such as "s3", or over a `FileSystem`."""
    protocol = filesystem.lower() if isinstance(filesystem, str) else "tensorquay"
    return bind(protocol, filesystem)()


def register(
    protocol: str, filesystem: str | FileSystem | None = None, *, replace: bool = False
) -> None:
    """Makes fsspec serve ``protocol://`` from `filesystem`: by default, our scheme of that name.

    To take over a protocol that fsspec knows, such as "s3" from s3fs, pass `replace`.
    """
    bound = bind(protocol, protocol if filesystem is None else filesystem)
    current = registry.get(protocol)
    if current and getattr(current, "_source", None) == bound._source:
        return
    if (current or protocol in known_implementations) and not replace:
        raise errors.AlreadyExistsError(
            f"cannot register {protocol}:// with fsspec: it is taken; pass replace=True"
        )
    fsspec.register_implementation(protocol, bound, clobber=True)
