"""Our filesystems as fsspec's, under fsspec's own abstract tests and ours."""

import gzip
import multiprocessing
import pickle

import fsspec
import pytest
from fsspec.registry import _registry
from fsspec.tests import abstract

import tensorquay as tq
from tensorquay import errors
from tensorquay.filesystems import MemoryFileSystem
from tensorquay.integrations.fsspec import as_fsspec, register
from tensorquay.testing import FaultyFileSystem


class TestAbstract(
    abstract.AbstractFixtures,
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
):
    @pytest.fixture(params=["file", "mem"])
    def fs(self, request):
        return as_fsspec(request.param)

    @pytest.fixture
    def fs_path(self, fs, mem_root, tmp_path_factory):
        if fs.protocol == "mem":
            return mem_root.removeprefix("mem://")
        return str(tmp_path_factory.mktemp("remote"))


@pytest.fixture
def backend():
    return FaultyFileSystem(MemoryFileSystem())


@pytest.fixture
def fs(backend):
    return as_fsspec(backend)


@pytest.fixture
def restored_registry():
    before = dict(_registry)
    yield
    _registry.clear()
    _registry.update(before)


def test_a_registered_protocol_serves_urls(root, restored_registry):
    scheme, _, path = root.partition("://")
    register("ours", scheme)
    register("ours", scheme)
    with fsspec.open(f"ours://{path}/d/f.txt.gz", "wt", compression="infer") as file:
        file.write("text")
    with tq.open(f"{root}/d/f.txt.gz", "rb") as file:
        assert gzip.decompress(file.read()) == b"text"
    assert [file.path for file in fsspec.open_files(f"ours://{path}/*/*")] == [f"{path}/d/f.txt.gz"]


def test_a_known_protocol_is_only_taken_over_on_request(mocked_s3, restored_registry):
    with pytest.raises(errors.AlreadyExistsError, match="replace=True"):
        register("s3")
    register("s3", replace=True)
    with fsspec.open(f"{mocked_s3}/d/f", "wb") as file:
        file.write(b"x")
    assert [entry.name for entry in tq.get_filesystem(mocked_s3).list_tree(mocked_s3)] == ["d/f"]
    with pytest.raises(errors.InvalidArgumentError, match="'endpoint_url'"):
        fsspec.filesystem("s3", endpoint_url="http://127.0.0.1:1")


def test_an_unknown_scheme_and_another_stores_uri_are_refused():
    with pytest.raises(errors.UnimplementedError):
        register("nosuch")
    with pytest.raises(errors.InvalidArgumentError, match="not a scheme"):
        as_fsspec("mem://x")
    with pytest.raises(errors.InvalidArgumentError, match="is not on mem://"):
        as_fsspec("mem").exists("s3://b/k")


def test_a_pickle_takes_along_what_a_new_process_could_not_find(mount, mem_root):
    assert pickle.loads(pickle.dumps(as_fsspec("mem"))) == as_fsspec("mem") != as_fsspec("file")
    fs = as_fsspec(mount(MemoryFileSystem()).removesuffix("://"))
    fs.pipe_file("f", b"data")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(fs.cat_file, (f"{fs.protocol}://f",)) == b"data"


@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("compression", [None, "gzip", "bz2", "zip"])
def test_a_block_publishes_unless_it_raises(fs, mode, compression):
    good, bad = ("GOOD", "bad") if mode == "w" else (b"GOOD", b"bad")
    with fs.open("f", mode, compression=compression) as file:
        file.write(good)
    with pytest.raises(KeyError), fs.open("f", mode, compression=compression) as file:
        file.write(bad)
        raise KeyError
    with fs.open("f", mode.replace("w", "r"), compression=compression) as file:
        assert file.read() == good


def test_a_transaction_publishes_at_its_end_or_not_at_all(fs):
    with fs.transaction:
        fs.pipe_file("a", b"1")
        assert not fs.exists("a")
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe({"a": b"2", "b": b"2"})
        raise KeyError
    assert fs.cat("*") == {"a": b"1"}


def test_reading_parts_and_appending(fs):
    fs.pipe_file("f", b"01234")
    with fs.open("f", "ab") as file:
        file.write(b"56789")
    assert [fs.cat_file("f", *ends) for ends in [(2, 4), (-3, None), (8, 99), (5, 2)]] == [
        b"23",
        b"789",
        b"89",
        b"",
    ]
    assert (fs.tail("f", 2), fs.read_block("f", 7, 99), fs.du("")) == (b"89", b"789", 10)
    assert fs.ls("f", detail=False) == ["f"]
    assert fs.modified("f").timestamp() == pytest.approx(fs.info("f")["mtime"])


def test_a_failure_never_becomes_false_or_an_empty_listing(fs, backend):
    fs.pipe_file("d/sub/f", b"")
    backend.fail(lambda call: call.uri.endswith("d/sub"))
    for ask in (fs.exists, fs.isdir, fs.isfile, lambda _: fs.find("d"), lambda _: fs.glob("d/**")):
        with pytest.raises(errors.UnavailableError):
            ask("d/sub")


def test_a_name_that_exists_is_not_a_pattern(fs):
    fs.pipe({"a1": b"plain", "a[1]": b"odd", "b1": b"", "b[1]": b""})
    assert fs.cat("a[1]") == b"odd"
    fs.mv("a[1]", "moved")
    fs.rm("b[1]")
    assert fs.cat("*") == {"a1": b"plain", "b1": b"", "moved": b"odd"}


def test_moves_lose_nothing(fs):
    fs.pipe({"d/a": b"1", "d/b": b"2", "other/a": b"3"})
    fs.mv("d/*", "d/")
    fs.mv("d/a", "d//a")
    with pytest.raises(errors.InvalidArgumentError, match="into itself"):
        fs.mv("d", "d/inside", recursive=True)
    with pytest.raises(errors.InvalidArgumentError, match="one name"):
        fs.mv("*/a", "all/")
    fs.mv("d", "other", recursive=True)
    assert fs.cat("", recursive=True, on_error="omit") == {
        "other/a": b"3",
        "other/d/a": b"1",
        "other/d/b": b"2",
    }


def test_a_download_that_fails_or_is_its_own_source_keeps_the_local_file(tmp_path):
    local = tmp_path / "f"
    local.write_bytes(b"GOOD")
    as_fsspec("file").get_file(str(local), str(local))
    faulty = tq.testing.FaultyFileSystem(tq.filesystems.MemoryFileSystem())
    fs = as_fsspec(faulty)
    fs.pipe_file("f", b"new")
    faulty.fail(lambda call: call.operation == "read")
    with pytest.raises(tq.errors.UnavailableError):
        fs.get_file("f", str(local))
    assert local.read_bytes() == b"GOOD"


def test_a_download_stays_inside_its_target(mocked_s3, tmp_path):
    fs = as_fsspec("s3")
    fs.pipe_file(f"{mocked_s3}/d/../x", b"x")
    with pytest.raises(ValueError):
        fs.get(f"{mocked_s3}/d", str(tmp_path / "got"), recursive=True)
    with pytest.raises(tq.errors.InvalidArgumentError):
        fs.get_file(f"{mocked_s3}/d/../x", f"{tmp_path}/got/../x")
    assert not (tmp_path / "x").exists()
