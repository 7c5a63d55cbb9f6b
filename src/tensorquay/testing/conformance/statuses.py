"""What each operation answers for a file, a directory, a missing name and a bad parent."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tensorquay import errors
from tensorquay.testing.conformance.sandbox import (
    ContractViolation,
    Sandbox,
    Topic,
    equal,
    expect,
    raises,
)

TOPIC = Topic("status")

_Status = type[errors.Error] | None
OK = None
NF = errors.NotFoundError
FP = errors.FailedPreconditionError
AE = errors.AlreadyExistsError


def _row(
    box: Sandbox,
    act: Callable[[str], object],
    file: _Status,
    directory: _Status,
    missing: _Status,
    no_parent: _Status = NF,
    *,
    try_directory: bool = True,
) -> None:
    """Tries `act` on each kind of name. What it refuses must be left as it was."""
    box.put("file")
    box.put("directory/inner")
    cases = [("a missing name", "missing", missing)]
    if try_directory:
        cases += [("a directory", "directory", directory)]
    if box.can.real_directories:
        cases += [("a missing parent", "nowhere/x", no_parent), ("a file as parent", "file/x", FP)]
    for kind, name, status in [*cases, ("a file", "file", file)]:
        try:
            with contextlib.nullcontext() if status is None else raises(status, f"on {kind}"):
                act(box.uri(name))
        except errors.UnimplementedError:
            raise
        except errors.Error as cause:
            raise ContractViolation(f"on {kind}: expected success, got {cause!r}") from cause
    if file is not OK:
        box.holds("file", b"data", "after a refusal")
    if directory is not OK:
        box.holds("directory/inner", b"data", "after a refusal")


def _writing_row(box: Sandbox, act: Callable[[str], object]) -> None:
    # To see an implied directory takes a listing, which a remote write must not depend on.
    _row(box, act, OK, FP, OK, try_directory=box.can.real_directories or not box.can.remote)


@TOPIC.check
def missing_file_is_not_found(box: Sandbox) -> None:
    try:
        with raises(NF, "stat"):
            box.fs.stat(box.uri("missing"))
        with raises(NF, "open_read"):
            box.fs.open_read(box.uri("missing"))
    except errors.UnimplementedError as cause:
        raise ContractViolation(f"stat and open_read are required: {cause}") from cause
    equal(box.fs.exists(box.uri("missing")), False, "exists")


@TOPIC.check
def errors_name_the_file(box: Sandbox) -> None:
    for operation in (box.fs.stat, box.fs.open_read):
        try:
            operation(box.uri("absent-name"))
        except errors.Error as error:
            expect("absent-name" in str(error), f"the message does not name the file: {error}")
        else:
            raise ContractViolation("a missing file gave no error")


@TOPIC.check
def open_read(box: Sandbox) -> None:
    _row(box, lambda uri: box.fs.open_read(uri).close(), OK, FP, NF)


@TOPIC.check
def open_write(box: Sandbox) -> None:
    _writing_row(box, lambda uri: box.fs.open_write(uri).close())


@TOPIC.check
def open_append(box: Sandbox) -> None:
    _writing_row(box, lambda uri: box.fs.open_append(uri).close())
    box.holds("file", b"data", "after appending nothing")
    box.holds("missing", b"", "after appending nothing")


@TOPIC.check
def open_region(box: Sandbox) -> None:
    _row(box, lambda uri: box.fs.open_region(uri).close(), OK, FP, NF)
    empty = box.put("empty", b"")
    with raises(errors.InvalidArgumentError, "on an empty file"):
        box.fs.open_region(empty)


@TOPIC.check
def stat(box: Sandbox) -> None:
    _row(box, box.fs.stat, OK, OK, NF)


@TOPIC.check
def predicates(box: Sandbox) -> None:
    box.put("file")
    box.put("directory/inner")
    for name, expected in {
        "file": (True, True, False),
        "directory": (True, False, True),
        "directory/": (True, False, True),
        "direct": (False, False, False),
        "nowhere/x": (False, False, False),
        "file/x": (False, False, False),
    }.items():
        answers = [
            ask(box.uri(name)) for ask in (box.fs.exists, box.fs.is_file, box.fs.is_directory)
        ]
        equal(tuple(answers), expected, f"exists, is_file and is_directory of {name!r}")


@TOPIC.check
def list_dir(box: Sandbox) -> None:
    _row(box, lambda uri: list(box.fs.list_dir(uri)), FP, OK, NF)
    _row(box, box.fs.list_names, FP, OK, NF)


@TOPIC.check
def list_tree(box: Sandbox) -> None:
    _row(box, lambda uri: list(box.fs.list_tree(uri)), FP, OK, NF)


@TOPIC.check
def create_dir(box: Sandbox) -> None:
    _row(box, box.fs.create_dir, AE, AE, OK)


@TOPIC.check
def create_dirs(box: Sandbox) -> None:
    _row(box, box.fs.create_dirs, FP, OK, OK, OK)


@TOPIC.check
def delete_file(box: Sandbox) -> None:
    _row(box, box.fs.delete_file, OK, FP, NF)
    box.holds("file", None, "after deleting it")


@TOPIC.check
def delete_dir(box: Sandbox) -> None:
    _row(box, box.fs.delete_dir, FP, FP, NF)


@TOPIC.check
def delete_tree(box: Sandbox) -> None:
    _row(box, box.fs.delete_tree, OK, OK, NF)
    box.holds_only([], "after deleting everything")


@TOPIC.check
def copy_source(box: Sandbox) -> None:
    _row(box, lambda uri: box.fs.copy_file(uri, box.uri("target")), OK, FP, NF)
    box.holds("target", b"data", "after the copy")
    box.holds("file", b"data", "after the copy")


@TOPIC.check
def copy_target(box: Sandbox) -> None:
    source = box.put("source", b"new")
    _writing_row(box, lambda uri: box.fs.copy_file(source, uri))
    for name in ("source", "file", "missing"):
        box.holds(name, b"new", "after the copies")


@TOPIC.check
def rename_source(box: Sandbox) -> None:
    _row(box, lambda uri: box.fs.rename_file(uri, box.uri("target")), OK, FP, NF)
    box.holds("target", b"data", "after the rename")
    box.holds("file", None, "after the rename")


@TOPIC.check
def rename_target(box: Sandbox) -> None:
    def rename(uri: str) -> None:
        try:
            box.fs.rename_file(box.put("source", b"new"), uri)
        except (NF, FP):
            box.holds("source", b"new", "after a refused rename")
            raise

    _writing_row(box, rename)
    for name in ("file", "missing"):
        box.holds(name, b"new", "after the renames")


@TOPIC.check
def rename_dir_source(box: Sandbox) -> None:
    _row(box, lambda uri: box.fs.rename_dir(uri, box.uri("target")), FP, OK, NF)
    box.holds("target/inner", b"data", "after the rename")
