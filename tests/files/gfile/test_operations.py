"""`gfile`'s functions, on every backend and between them."""

import boto3
import pytest

from tensorquay import errors, gfile
from tensorquay.filesystems import MemoryFileSystem
from tensorquay.testing import FaultyFileSystem

TREE = {"a": b"1", "sub/b": b"22", "sub/deep/c": b"", "empty/": None}


def test_queries_describe_a_tree(root, fill):
    fill(root, TREE)
    assert gfile.listdir(root) == ["a", "empty", "sub"]
    assert [gfile.exists(f"{root}/{name}") for name in ("a", "sub", "su")] == [True, True, False]
    assert [gfile.isdir(f"{root}/{name}") for name in ("a", "empty", "su")] == [False, True, False]
    stat = gfile.stat(f"{root}/sub/b".encode())
    assert (stat.length, stat.is_directory, stat.mtime_nsec > 0) == (2, False, True)
    assert gfile.glob([f"{root}/s*/?", f"{root}/a"]) == [f"{root}/sub/b", f"{root}/a"]
    assert list(gfile.walk(f"{root}/sub", topdown=False)) == [
        (f"{root}/sub/deep", [], ["c"]),
        (f"{root}/sub", ["deep"], ["b"]),
    ]


def test_walk_can_be_pruned_reports_what_is_missing_and_ends_at_a_loop(tmp_path, fill):
    (fill(tmp_path, TREE) / "sub/loop").symlink_to(tmp_path)
    seen, missing = [], []
    for directory, directories, _ in gfile.walk(tmp_path):
        directories[:] = [name for name in directories if name != "deep"]
        seen.append(directory.removeprefix(str(tmp_path)))
    assert seen == ["", "/empty", "/sub"]
    assert list(gfile.walk(tmp_path / "none", onerror=missing.append)) == []
    assert [type(error) for error in missing] == [errors.NotFoundError]


def test_refusals_change_nothing(root, fill, held):
    fill(root, TREE)
    for kind, function, *arguments in [
        (errors.NotFoundError, gfile.listdir, "a"),
        (errors.NotFoundError, gfile.remove, "none"),
        (errors.NotFoundError, gfile.rmtree, "none"),
        (errors.NotFoundError, gfile.copy, "none", "new"),
        (errors.NotFoundError, gfile.rename, "none", "new"),
        (errors.FailedPreconditionError, gfile.remove, "sub"),
        (errors.FailedPreconditionError, gfile.makedirs, "a"),
        (errors.AlreadyExistsError, gfile.copy, "a", "sub/b"),
        (errors.AlreadyExistsError, gfile.rename, "a", "sub/b"),
        (errors.InvalidArgumentError, gfile.copy, "sub", "new"),
        (errors.InvalidArgumentError, gfile.rename, "sub", "sub/deep/new"),
        (errors.FailedPreconditionError, gfile.copy, "a", "sub", True),
        (errors.FailedPreconditionError, gfile.rename, "a", "empty", True),
        (errors.FailedPreconditionError, gfile.rename, "sub", "a", True),
        (errors.FailedPreconditionError, gfile.rename, "empty", "sub", True),
    ]:
        with pytest.raises(kind):
            function(*(each if each is True else f"{root}/{each}" for each in arguments))
    assert held(root) == TREE


def test_directories_move_within_and_between_schemes(root, mount, fill, held):
    here, there, elsewhere = f"{root}/here", f"{root}/there", mount(MemoryFileSystem()) + "d"
    fill(here, TREE)
    for source, target in [(here, there), (there, elsewhere), (elsewhere, here)]:
        gfile.rename(source, target)
        assert (held(target), gfile.exists(source)) == (TREE, False)


@pytest.mark.parametrize("name", ["a #1", "a?b", "a:b@c", "100%", "a%20b", "a+b", "a[1]"])
def test_names_are_literal(root, mem_root, fill, held, name):
    top = fill(f"{root}/d", {name: b"odd", "a1": b"plain"})
    gfile.copy(f"{top}/{name}", f"{mem_root}/{name}")
    gfile.remove(f"{top}/{name}")
    assert held(top) == {"a1": b"plain"}
    gfile.rename(f"{mem_root}/{name}", f"{top}/{name}")
    assert held(top) == {name: b"odd", "a1": b"plain"}


def test_another_tools_keys_neither_trap_a_walk_nor_widen_a_delete(mocked_s3):
    bucket, client = mocked_s3.removeprefix("s3://"), boto3.client("s3")
    for key in ["d/", "d//x", "d/../x", "d/y", "d2/x"]:
        client.put_object(Bucket=bucket, Key=key, Body=b"")
    levels = list(gfile.walk(f"{mocked_s3}/d"))
    assert levels[0][2] == ["y"]
    assert len(levels) <= 3
    gfile.rmtree(f"{mocked_s3}/d")
    assert [item["Key"] for item in client.list_objects_v2(Bucket=bucket)["Contents"]] == ["d2/x"]


def test_rmtree_carries_on_and_reports_what_is_left(mount, fill, held):
    faulty = FaultyFileSystem(MemoryFileSystem())
    top = fill(mount(faulty) + "d", TREE)
    faulty.fail(lambda call: call.uri.endswith("/b"), error=errors.PermissionDeniedError)
    with pytest.raises(errors.PermissionDeniedError, match="sub/b") as caught:
        gfile.rmtree(top)
    faulty.heal()
    assert caught.value.undeleted_files == (f"{top}/sub/b",)
    assert set(caught.value.undeleted_dirs) == {top, f"{top}/sub"}
    assert held(top) == {"sub/b": b"22"}


@pytest.mark.parametrize("query", ["exists", "isdir", "listdir", "glob", "walk"])
def test_a_failure_is_never_false_or_empty(mount, query):
    faulty = FaultyFileSystem(MemoryFileSystem())
    faulty.fail(1, forever=True)
    with pytest.raises(errors.UnavailableError):
        list(getattr(gfile, query)(mount(faulty) + "d") or ())


def test_the_empty_path_names_nothing_and_needs_no_creating():
    gfile.makedirs("")
    assert (gfile.exists(""), gfile.isdir(""), gfile.glob("")) == (False, False, [])


def test_the_parents_that_makedirs_created_outlive_their_children(root):
    gfile.makedirs(f"{root}/run/stage/tmp")
    gfile.rmtree(f"{root}/run/stage/tmp")
    assert gfile.listdir(f"{root}/run/stage") == []
    gfile.rmtree(f"{root}/run/stage")
    assert gfile.listdir(f"{root}/run") == []


def test_makedirs_refuses_a_path_through_a_file(root, fill, held):
    with pytest.raises(NotADirectoryError):
        gfile.makedirs(fill(root, {"f": b"x"}) + "/f/a/b")
    assert held(root) == {"f": b"x"}


def test_a_failed_precondition_is_not_taken_for_a_missing_directory(mount):
    faulty = FaultyFileSystem(MemoryFileSystem())
    faulty.fail(lambda call: call.operation == "list_dir", error=errors.FailedPreconditionError)
    for top in (mount(faulty), mount(lambda: 1 / 0)):  # the second cannot start
        for ask in (gfile.listdir, lambda top: list(gfile.walk(top))):
            with pytest.raises(errors.FailedPreconditionError):
                ask(top)
