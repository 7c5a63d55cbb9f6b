import gc
import os

import pytest

from tensorquay import errors
from tensorquay.filesystems import LocalFileSystem, MemoryFileSystem, WriteOptions
from tensorquay.filesystems.local import system
from tensorquay.testing import Call, FaultyFileSystem


@pytest.fixture
def fs():
    return FaultyFileSystem(MemoryFileSystem())


def write(fs, uri, data=b"data"):
    with fs.open_write(uri) as file:
        file.append(data)


def test_it_logs_the_calls_on_readers_and_writers_with_their_bytes(fs):
    with fs.open_write("f", WriteOptions(head=2)) as file:
        file.append(b"abc")
        file.lend([memoryview(b"d"), memoryview(b"ef")])
        file.write_head(b"HD")
        file.flush()
        file.sync()
    with fs.open_read("f") as file:
        file.read_vectored(1, [memoryview(bytearray(2)), memoryview(bytearray(99))])
    assert fs.calls == [
        Call("open_write", "f"),
        Call("append", "f", 2, 3),
        Call("append", "f", 5, 3),
        Call("write_head", "f", 0, 2),
        Call("flush", "f"),
        Call("sync", "f"),
        Call("close", "f"),
        Call("open_read", "f"),
        Call("read", "f", 1, 7),
    ]
    assert (fs.bytes_written, fs.bytes_read, fs.count("append", "read")) == (8, 7, 3)
    fs.reset()
    assert (fs.bytes_written, fs.bytes_read, fs.count()) == (0, 0, 0)


def test_derived_operations_appear_as_their_parts_and_a_backends_own_as_one(fs):
    write(fs, "d/f")
    fs.reset()
    fs.rename_file("d/f", "d/g")
    fs.delete_tree("d")
    operations = [call.operation for call in fs.calls]
    assert operations == ["rename_file", "stat", "list_dir", "delete_file", "delete_dir"]


def test_the_nth_call_from_now_fails_once(fs):
    write(fs, "f")
    fs.fail(2)
    fs.stat("f")
    with pytest.raises(errors.UnavailableError, match="cannot delete_file f"):
        fs.delete_file("f")
    assert fs.exists("f")
    assert fs.failed == [Call("delete_file", "f")]


@pytest.mark.parametrize("after", [False, True])
def test_a_call_fails_before_or_after_it_takes_effect(fs, after):
    fs.fail(lambda call: call.operation == "close", after=after, error=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        write(fs, "f")
    assert fs.exists("f") == after


@pytest.mark.parametrize("at", [1, 2, 3])
def test_failing_for_good_stops_the_clean_up_too(at, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "open_nameless", lambda *_: None)
    fs = FaultyFileSystem(LocalFileSystem())
    fs.fail(at, after=at < 3, forever=True)
    with pytest.raises(errors.UnavailableError):
        write(fs, f"{tmp_path}/f")
    with pytest.raises(errors.UnavailableError):
        fs.create_dir(f"{tmp_path}/d")
    gc.collect(1)
    fs.heal()
    (staged,) = fs.list_staged(str(tmp_path))
    assert os.listdir(tmp_path) == [os.path.basename(staged.uri)]


def test_calls_are_counted_from_one(fs):
    with pytest.raises(errors.InvalidArgumentError, match="from 1"):
        fs.fail(0)
