"""`GFile`'s habits, on every backend."""

import gc
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tensorquay import errors, gfile
from tensorquay.filesystems import MemoryFileSystem
from tensorquay.testing import FaultyFileSystem

GFile = gfile.GFile


def test_nothing_is_opened_until_it_is_used(mem_root, held):
    GFile(f"{mem_root}/f", "w").close()
    missing = GFile(f"{mem_root}/f")
    assert held(mem_root) == {}
    with pytest.raises(errors.NotFoundError):
        missing.read()


def test_flush_publishes_and_an_exception_publishes_nothing_more(root, fill, held):
    fill(root, {"f": b"old"})
    with pytest.raises(KeyError), GFile(f"{root}/f", "w") as file:
        file.write("é")
        assert held(root) == {"f": b"old"}
        file.flush()
        file.write(b"2")
        file.flush()
        assert (file.tell(), file.size()) == (3, 3)
        file.write("never" * 100_000)
        raise KeyError
    assert held(root) == {"f": "é2".encode()}


@pytest.mark.parametrize("mode", ["w", "a", "r+", "w+"])
def test_an_exception_before_any_flush_keeps_the_old_content(root, fill, held, mode):
    with pytest.raises(KeyError), GFile(f"{fill(root, {'f': b'GOOD'})}/f", mode) as file:
        file.write("bad")
        raise KeyError
    del file
    assert held(root) == {"f": b"GOOD"}


@pytest.mark.parametrize("in_cycle", [False, True])
def test_dropping_it_publishes(root, held, in_cycle):
    file = GFile(f"{root}/f", "w")
    file.write("kept")
    file.cycle = file if in_cycle else None
    del file
    gc.collect()
    assert held(root) == {"f": b"kept"}


def test_one_left_open_at_exit_is_published(mocked_s3, held):
    code = "import sys, tensorquay as tq; f = tq.gfile.GFile(sys.argv[1], 'w'); f.write('kept')"
    run = subprocess.run([sys.executable, "-c", code, f"{mocked_s3}/f"], capture_output=True)
    assert (run.stderr, held(mocked_s3)) == (b"", {"f": b"kept"})


def test_after_a_failed_flush_nothing_is_added_to_the_old_file(mount, fill, held):
    faulty = FaultyFileSystem(MemoryFileSystem())
    top = fill(mount(faulty) + "d", {"f": b"old"})
    file = GFile(f"{top}/f", "w")
    file.write("new")
    faulty.fail(lambda call: call.operation == "close")
    with pytest.raises(errors.UnavailableError):
        file.flush()
    faulty.heal()
    for step in (lambda: file.write("more"), file.close):
        with pytest.raises(errors.Error):
            step()
    assert held(top) == {"f": b"old"}


def test_a_dropped_file_that_cannot_be_published_warns(mount):
    faulty = FaultyFileSystem(MemoryFileSystem())
    faulty.fail(lambda call: call.operation == "close")
    with pytest.warns(RuntimeWarning, match="not written"):
        GFile(mount(faulty) + "f", "w").write("x")


def test_characters_and_carriage_returns_survive(root, fill):
    uri = fill(root, {"f": "é€\r\na\rb\n".encode()}) + "/f"
    text = GFile(uri)
    assert [text.read(1), text.read(2), text.tell(), *text] == ["é", "€", 5, "\n", "a\rb\n"]
    assert GFile(uri, "rb").readlines() == ["é€\r\n".encode(), b"a\rb\n"]
    assert GFile(uri).read(1 << 60) == "é€\r\na\rb\n"


@pytest.mark.parametrize(
    ("read", "seek", "expected"),
    [(0, None, b"XYcdef"), (2, None, b"abXYef"), (-1, None, b"abcdefXY"), (-1, 0, b"XY")],
)
def test_update_mode_destroys_only_what_was_read_and_rewound(
    root, fill, held, read, seek, expected
):
    with GFile(fill(root, {"f": b"abcdef"}) + "/f", "r+") as file:
        file.read(read)
        if seek is not None:
            file.seek(seek)
        file.write("X")
        file.write("Y")
    assert held(root) == {"f": expected}


def test_reading_sees_the_objects_own_writes(root):
    with GFile(f"{root}/f", "w+") as file:
        file.write("one\n")
        assert file.read() == "one\n"
        file.write("two\n")
        assert file.read() == "two\n"
        file.seek(-8, 2)
        assert file.readline() == "one\n"


def test_numpy_and_zipfile_take_it(root):
    with GFile(f"{root}/a.npy", "wb") as file:
        np.save(file, np.arange(5))
    assert np.load(GFile(f"{root}/a.npy", "rb")).tolist() == [0, 1, 2, 3, 4]
    with GFile(f"{root}/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("member", "content")
    assert zipfile.ZipFile(GFile(f"{root}/a.zip", "rb")).read("member") == b"content"


def test_misuse_has_tensorflows_errors(mem_root, fill):
    uri = fill(mem_root, {"f": b"hello"}) + "/f"
    for kind, step in [
        (errors.InvalidArgumentError, lambda: GFile(uri, "x")),
        (errors.PermissionDeniedError, lambda: GFile(uri).write("x")),
        (errors.PermissionDeniedError, lambda: GFile(uri, "w").read()),
        (errors.OutOfRangeError, lambda: GFile(uri).seek(6)),
        (errors.InvalidArgumentError, lambda: GFile(uri).seek(-1)),
        (errors.InvalidArgumentError, lambda: GFile(uri).seek(0, 3)),
        (TypeError, lambda: GFile(uri).seek()),
        (TypeError, lambda: GFile(uri, "w").write(5)),
    ]:
        with pytest.raises(kind):
            step()
    assert GFile(uri).read() == "hello"
