"""fsspec's ``mv`` as renames, since its own copy and delete loses a file moved onto itself.

Each file ends where fsspec's ``copy`` would put it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from typing import Any

from fsspec.utils import common_prefix

from tensorquay import errors
from tensorquay.files import trees
from tensorquay.filesystems import FileSystem, uris


def plan(fs: Any, source: Any, target: Any) -> list[tuple[str, str]]:
    """The old and the new path of each thing that ``fs.mv(source, target)`` moves."""
    if isinstance(target, list):
        return list(zip(source, target, strict=True))
    paths, new = fs.expand_path(source), fs._strip_protocol(target)
    if isinstance(source, list | tuple):
        moves = [(path, uris.join(new, uris.basename(path))) for path in outermost(paths)]
        if len({name for _, name in moves}) < len(moves):
            raise errors.InvalidArgumentError(f"cannot move {source}: two files have one name")
        return moves
    if paths != [fs._strip_protocol(source)]:  # a pattern, whose matches keep what sets them apart
        top = common_prefix(paths) if len(paths) > 1 else paths[0].rpartition("/")[0]
        below = outermost([path for path in paths if path != top])
        return [(path, uris.join(new, path[len(top) :].lstrip("/"))) for path in below]
    (old,) = paths
    if old == new or (_ends_in_slash(source) and fs.isdir(old)):
        return [(old, new)]
    into = _ends_in_slash(target) or fs.isdir(new)
    return [(old, uris.join(new, uris.basename(old)) if into else new)]


def outermost(paths: Collection[str]) -> list[str]:
    """The `paths` that are not below another of them."""
    every = set(paths)
    return [path for path in paths if every.isdisjoint(trees.ancestors(path))]


def move(filesystem: FileSystem, old: str, new: str, *, is_directory: bool) -> None:
    """Renames. A directory is merged into one that is there, unless either holds the other."""
    if not is_directory:
        filesystem.rename_file(old, new)
        return
    first, second = filesystem.canonical(old), filesystem.canonical(new)
    nested = trees.within(first, second) or trees.within(second, first)
    if nested or not filesystem.is_directory(new):
        filesystem.rename_dir(old, new)
        return
    for entry in list(filesystem.list_dir(old)):
        ends = uris.join(old, entry.name), uris.join(new, entry.name)
        move(filesystem, *ends, is_directory=entry.stat.is_directory and not entry.is_link)
    with contextlib.suppress(errors.NotFoundError):  # an implied one goes with its last file
        filesystem.delete_dir(old)


def _ends_in_slash(path: Any) -> bool:
    return os.fsdecode(path).endswith("/")
