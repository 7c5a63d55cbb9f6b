"""Directories: listing, creating, deleting and moving them."""

from __future__ import annotations

import contextlib

from tensorquay import errors
from tensorquay.testing.conformance.sandbox import (
    ContractViolation,
    Sandbox,
    Topic,
    equal,
    expect,
    need,
    raises,
)

TOPIC = Topic("tree")


@TOPIC.check
def listing_describes_each_child_once(box: Sandbox) -> None:
    for name in ("d/file", "d/sub/one", "d/sub/two", "d2/other"):
        box.put(name, b"12345")
    found = sorted(
        (entry.name, None if entry.stat.is_directory else entry.stat.size)
        for entry in box.fs.list_dir(box.uri("d"))
    )
    equal(found, [("file", 5), ("sub", None)], "names and sizes")


@TOPIC.check
def listing_by_prefix(box: Sandbox) -> None:
    for name in ("pre", "prefix/f", "a-pre", "p*"):
        box.put(name)
    for prefix, expected in {"pre": ["pre", "prefix"], "p*": ["p*"], "none": []}.items():
        found = sorted(entry.name for entry in box.fs.list_dir(box.root, prefix=prefix))
        equal(found, expected, f"the children that start with {prefix!r}")
        equal(sorted(box.fs.list_names(box.root, prefix=prefix)), expected, "their bare names")


@TOPIC.check
def listing_is_never_stale(box: Sandbox) -> None:
    box.put("a")
    equal(box.names(), ["a"], "the first listing")
    box.put("b")
    box.source.fs.delete_file(box.source.uri("a"))
    equal(box.names(), ["b"], "the listing after a write and a delete")


@TOPIC.check
def walk_gives_parents_first(box: Sandbox) -> None:
    files = ["a/b/c", "a/d", "a-b", "e"]
    for name in files:
        box.put(f"d/{name}")
    box.put("d2/other")
    entries = list(box.fs.list_tree(box.uri("d")))
    equal(sorted(e.name for e in entries if not e.stat.is_directory), sorted(files), "the files")
    order = [entry.name for entry in entries]
    equal(len(order), len(set(order)), "the number of entries, each once")
    for at, entry in enumerate(entries):
        if entry.stat.is_directory:
            expect(entry.name in ("a", "a/b"), f"{entry.name!r} is not a directory here")
            early = [name for name in order[:at] if name.startswith(f"{entry.name}/")]
            equal(early, [], f"what came before its directory {entry.name!r}")


@TOPIC.check
def empty_directory_exists(box: Sandbox) -> None:
    uri = box.mkdir("d")
    equal(box.fs.is_directory(uri), True, "is_directory")
    equal((box.names(), box.names("d")), (["d"], []), "the listings of its parent and of itself")
    equal(
        [(e.name, e.stat.is_directory) for e in box.fs.list_tree(box.root)], [("d", True)], "tree"
    )
    box.fs.delete_file(box.put("d/f"))
    equal(box.fs.is_directory(uri), True, "is_directory once its last file has gone")
    box.fs.delete_dir(uri)
    equal(box.fs.exists(uri), False, "exists after delete_dir")


@TOPIC.check
def create_dirs_makes_parents(box: Sandbox) -> None:
    need(box.can.empty_directories, "empty_directories")
    box.fs.create_dirs(box.uri("a/b/c"))
    for name in ("a", "a/b", "a/b/c"):
        equal(box.fs.is_directory(box.uri(name)), True, f"is_directory of {name!r}")


@TOPIC.check
def parents_are_real_or_implied(box: Sandbox) -> None:
    if box.can.real_directories:
        with raises(errors.NotFoundError, "a write under missing parents"):
            box.fs.open_write(box.uri("a/b/f")).close()
    else:
        box.fs.open_write(box.uri("a/b/f")).close()
    equal(box.fs.is_directory(box.uri("a/b")), not box.can.real_directories, "is_directory")


@TOPIC.check
def batch_delete_ignores_missing_files(box: Sandbox) -> None:
    first, _, third = (box.put(name) for name in "abc")
    box.fs.delete_files([])
    box.fs.delete_files([first, box.uri("missing"), third])
    for name, expected in (("a", None), ("b", b"data"), ("c", None)):
        box.holds(name, expected, "after a batch delete")


@TOPIC.check
def delete_tree_spares_its_neighbours(box: Sandbox) -> None:
    for name in ("d/f", "d/sub/deep/f", "d2/f", "d.txt"):
        box.put(name)
    if box.can.empty_directories:
        box.mkdir("d/empty")
    box.fs.delete_tree(box.uri("d"))
    equal(box.names(), ["d.txt", "d2"], "what is left")
    box.holds("d2/f", b"data", "after deleting 'd'")


@TOPIC.check
def delete_tree_reports_a_missing_root(box: Sandbox) -> None:
    box.fs.delete_file(box.put("f"))
    try:
        box.fs.delete_tree(box.uri("f"))
    except errors.NotFoundError as error:
        counts = len(error.undeleted_files), len(error.undeleted_dirs)
        equal(counts, (0, 1), "the numbers of undeleted files and directories")
    else:
        raise ContractViolation("deleting a missing tree succeeded")


@TOPIC.check
def rename_dir_moves_everything(box: Sandbox) -> None:
    for name in ("d/f", "d/sub/g", "d2/f"):
        box.put(name, name.encode())
    empty = ["empty"] if box.can.empty_directories else []
    for name in empty:
        box.mkdir(f"d/{name}")
    box.fs.rename_dir(box.uri("d"), box.uri("d3"))
    equal((box.names(), box.names("d3")), (["d2", "d3"], [*empty, "f", "sub"]), "the listings")
    box.holds("d3/sub/g", b"d/sub/g", "after the move")
    box.holds("d2/f", b"d2/f", "after moving 'd'")


@TOPIC.check
def rename_dir_onto_an_empty_directory(box: Sandbox) -> None:
    box.put("d/f")
    box.fs.rename_dir(box.uri("d"), box.mkdir("empty"))
    equal((box.names(), box.names("empty")), (["empty"], ["f"]), "the listings")


@TOPIC.check
def rename_dir_replaces_nothing(box: Sandbox) -> None:
    names = ("d/f", "full/f", "file")
    for name in names:
        box.put(name, name.encode())
    for target in ("full", "file"):
        with raises(errors.FailedPreconditionError, f"moving a directory onto {target!r}"):
            box.fs.rename_dir(box.uri("d"), box.uri(target))
    for name in names:
        box.holds(name, name.encode(), "after a refused move")


@TOPIC.check
def directory_into_itself_loses_nothing(box: Sandbox) -> None:
    box.put("d/f")
    with raises(errors.InvalidArgumentError, "moving a directory into itself"):
        box.fs.rename_dir(box.uri("d"), box.uri("d/inside"))
    with contextlib.suppress(errors.InvalidArgumentError):
        box.fs.rename_dir(box.uri("d"), box.uri("d/"))
    equal(box.names("d"), ["f"], "the listing")
    box.holds("d/f", b"data", "after moving 'd' onto itself")
