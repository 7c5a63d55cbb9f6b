import pytest

from tensorquay import errors
from tensorquay.filesystems import WriteOptions
from tensorquay.testing import CrashableFileSystem


@pytest.fixture
def fs():
    return CrashableFileSystem()


def write(fs, uri, data, **options):
    with fs.open_write(uri, WriteOptions(**options)) as file:
        file.append(data)


def content(fs, uri):
    if not fs.exists(uri):
        return None
    with fs.open_read(uri) as file:
        return file.read(0, file.size)


def outcomes(fs, *uris, **options):
    return {tuple(content(s, uri) for uri in uris) for s in fs.possible_crashes(**options)}


def test_an_unsynced_file_may_be_missing_empty_short_or_holed(fs):
    write(fs, "f", b"abcd")
    assert outcomes(fs, "f") == {(None,), (b"",), (b"ab",), (b"\0\0cd",), (b"abcd",)}
    assert content(fs, "f") == b"abcd"


def test_syncing_a_file_saves_its_bytes_and_syncing_its_directory_its_name(fs):
    with fs.open_write("f") as file:
        file.append(b"abcd")
        file.sync()
    assert outcomes(fs, "f") == {(None,), (b"abcd",)}
    fs.sync_dir("/")
    assert outcomes(fs, "f") == {(b"abcd",)}


def test_a_durable_file_goes_with_a_directory_that_was_not_synced(fs):
    fs.create_dir("d")
    write(fs, "d/f", b"x", durable=True)
    assert fs.unsynced == ["create d"]
    assert outcomes(fs, "d/f") == {(None,), (b"x",)}


def test_a_later_change_can_survive_an_earlier_one(fs):
    write(fs, "a", b"1", durable=True)
    write(fs, "b", b"2", durable=True)
    fs.delete_file("a")
    fs.delete_file("b")
    fs.crash(keep=[1])
    assert (content(fs, "a"), content(fs, "b"), fs.unsynced) == (b"1", None, [])


def test_a_rename_happens_whole_or_not_at_all(fs):
    write(fs, "a", b"new", durable=True)
    write(fs, "b", b"old", durable=True)
    fs.rename_file("a", "b")
    assert outcomes(fs, "a", "b") == {(b"new", b"old"), (None, b"new")}


def test_a_crash_in_the_past_shows_an_order_that_a_later_sync_hides(fs):
    start = fs.moment
    with fs.open_write("data") as file:
        file.append(b"d")
        file.sync()
    write(fs, "record", b"r", durable=True)
    assert outcomes(fs, "data", "record") == {(b"d", b"r")}
    assert (None, b"r") in outcomes(fs, "data", "record", since=start)


def test_an_append_keeps_what_was_synced(fs):
    write(fs, "log", b"1", durable=True)
    file = fs.open_append("log")
    file.append(b"2")
    file.sync()
    file.append(b"3")
    file.flush()
    reader = fs.open_read("log")
    fs.crash()
    assert content(fs, "log") == b"12"
    for use in (file.close, lambda: reader.read(0, 1)):
        with pytest.raises(errors.UnavailableError, match="before the crash"):
            use()


def test_many_changes_are_sampled_with_both_extremes(fs):
    for index in range(20):
        fs.create_dir(f"d{index}")
    counts = [len(list(survivor.list_dir("/"))) for survivor in fs.possible_crashes(limit=64)]
    assert len(counts) == 64
    assert {0, 1, 19, 20} < set(counts)
