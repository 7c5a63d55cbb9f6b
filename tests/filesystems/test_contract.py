"""The operations that the host derives, and the rules that the base handles keep, under faults."""

import itertools
import pickle

import numpy as np
import pytest

from tensorquay import errors
from tensorquay.filesystems import FileSystem, MemoryFileSystem, RandomAccessFile, WritableFile
from tensorquay.testing import FaultyFileSystem

FILES = ["d/a", "d/b", "d/sub/c"]


def populated():
    fs = FaultyFileSystem(MemoryFileSystem())
    for name in FILES:
        with fs.inner.open_write(name) as file:
            file.append(name.encode())
    return fs


def read(fs, uri):
    with fs.open_read(uri) as file:
        return file.read(0, file.size)


@pytest.fixture
def fs():
    return populated()


@pytest.mark.parametrize(
    "error", [errors.UnavailableError, errors.PermissionDeniedError, errors.FailedPreconditionError]
)
@pytest.mark.parametrize("forever", [False, True])
def test_a_failure_never_becomes_false_or_an_empty_listing(fs, error, forever):
    for ask in (fs.exists, fs.is_file, fs.is_directory, fs.glob):
        fs.fail(1, forever=forever, error=error)
        with pytest.raises(error):
            ask("d/a")
    for ask in (lambda: fs.glob("d/*"), lambda: list(fs.list_staged("d"))):
        fs.fail(1, forever=forever, error=error)
        with pytest.raises(error):
            ask()


def test_a_recursive_delete_carries_on_and_reports_what_remains(fs):
    fs.fail(
        lambda call: (call.operation, call.uri) == ("delete_file", "d/a"),
        error=errors.PermissionDeniedError,
    )
    with pytest.raises(errors.PermissionDeniedError, match="'d/a', 'd'") as caught:
        fs.delete_tree("d")
    assert (caught.value.undeleted_files, caught.value.undeleted_dirs) == (("d/a",), ("d",))
    assert [entry.name for entry in fs.list_tree("d")] == ["a"]


def test_a_directory_move_that_fails_at_any_call_keeps_a_whole_copy():
    for number in itertools.count(1):
        fs = populated()
        fs.fail(number)
        try:
            fs.rename_dir("d", "e")
            break
        except errors.UnavailableError:
            fs.heal()
        whole = "e" if fs.exists("e") else "d"  # half a copy is taken back
        assert [read(fs, whole + name[1:]).decode() for name in FILES] == FILES
    assert number > 10 and not fs.failed


def test_a_store_that_ignores_case_does_not_lose_a_renamed_file():
    class Folding(MemoryFileSystem):
        copy_file, rename_file = FileSystem.copy_file, FileSystem.rename_file

    for name in ("open_read", "open_write", "stat", "delete_file"):
        method = getattr(MemoryFileSystem, name)
        setattr(Folding, name, lambda self, uri, *rest, m=method: m(self, uri.lower(), *rest))
    fs = Folding()
    with fs.open_write("readme") as file:
        file.append(b"text")
    fs.rename_file("readme", "README")
    assert read(fs, "README") == b"text"
    assert len(list(fs.list_dir("/"))) == 1


def test_glob_lists_only_where_a_wildcard_is(fs):
    assert fs.glob("d/sub/c*") == ["d/sub/c"]
    assert [(call.operation, call.uri) for call in fs.calls] == [("list_dir", "d/sub")]


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("[]]", "]", True),
        ("[!]]", "]", False),
        ("[a-]", "-", True),
        ("[z-a]", "m", False),
        (r"[\]x]", "]", True),
        ("a[", "a[", True),
        ("a.?", "abc", False),
        ("a*", "a\nb", True),
        ("*a*b", "ab", True),
        ("*a*ab", "aab", True),
        ("*a" * 40 + "b", "a" * 200, False),
    ],
    ids=lambda value: str(value)[:8],
)
def test_glob_syntax(pattern, name, matches):
    fs = MemoryFileSystem()
    fs.open_write(f"x://{name}").close()
    assert fs.glob(f"x://{pattern}") == [f"x://{name}"] * matches


def test_a_swallowed_write_failure_still_publishes_nothing(fs):
    file = fs.open_write("d/a")
    fs.fail(1)
    with pytest.raises(errors.UnavailableError):
        file.append(b"lost")
    with pytest.raises(errors.AbortedError, match="earlier write failed"):
        file.close()
    assert read(fs, "d/a") == b"d/a"


@pytest.mark.parametrize("data", ["text", np.arange(6)[::2]])
def test_what_is_not_contiguous_bytes_is_refused(fs, data):
    with fs.open_write("f") as file, pytest.raises(errors.InvalidTypeError, match="contiguous"):
        file.append(data)


def test_a_read_only_buffer_and_a_pickled_writer_are_refused(fs):
    with pytest.raises(errors.InvalidTypeError, match="read-only"):
        fs.open_read("d/a").read_into(0, b"abc")
    with pytest.raises(TypeError, match="open writer"):
        pickle.dumps(fs.inner.open_write("f"))


class Source(RandomAccessFile):
    def __init__(self, data, size):
        super().__init__("f", size, "")
        self.data, self.reads = data, 0

    def _read(self, offset, buffer):
        self.reads += 1
        part = self.data[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)


def test_a_file_that_shrank_is_an_error_and_not_its_end():
    with pytest.raises(errors.AbortedError, match="ends at byte 3"):
        Source(b"abc", 10).read(0, 10)


def test_many_small_buffers_cost_one_request_without_a_vectored_read():
    source = Source(bytes(range(200)), 200)
    buffers = [memoryview(bytearray(2)) for _ in range(100)]
    source.read_vectored(0, buffers)
    assert (b"".join(buffers), source.reads) == (source.data, 1)


def test_appending_in_memory_disturbs_neither_a_reader_nor_a_copy():
    fs = MemoryFileSystem()
    with fs.open_append("f") as file:
        file.append(b"a long start")
    reader = fs.open_read("f")
    fs.copy_file("f", "g")
    for name in "fg":
        with fs.open_append(name) as file:
            file.append(name.encode())
    assert (read(fs, "f"), read(fs, "g")) == (b"a long startf", b"a long startg")
    assert reader.read(0, 100) == b"a long start"


def test_a_mover_that_loses_a_race_spares_the_winners_files():
    class Raced(MemoryFileSystem):
        def copy_file(self, source, target):
            super().copy_file(source, target)  # the other mover, from start to end
            self.delete_file(source)
            super().copy_file(source, target)

    filesystem = Raced()
    filesystem.open_write("x://old/f").close()
    with pytest.raises(errors.NotFoundError):
        filesystem.rename_dir("x://old", "x://new")
    assert filesystem.is_file("x://new/f")


def test_a_writers_own_attributes_do_not_disturb_the_base_class():
    class Counting(WritableFile):
        _position = 0

        def _write(self, data):
            self._position += len(data)

        _publish = _discard = lambda self: None

    with Counting("f") as file:
        file.append(b"abc")
        assert (file.tell(), file._position) == (3, 3)
