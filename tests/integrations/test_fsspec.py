"""Our filesystems as fsspec's, under fsspec's own abstract tests and ours."""

import gzip
import io
import multiprocessing
import pickle

import fsspec
import pytest
from fsspec.registry import _registry
from fsspec.tests import abstract

import tensorquay as tq
from tensorquay import errors
from tensorquay.filesystems import FileStat, MemoryFileSystem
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


def test_a_name_that_exists_is_not_a_pattern(fs, tmp_path):
    fs.pipe({"a1": b"plain", "a[1]": b"odd", "b1": b"", "b[1]": b""})
    assert fs.cat("a[1]") == b"odd"
    fs.get("a[1]", f"{tmp_path}/got")
    fs.copy("a[1]", "copied")
    fs.mv("a[1]", "moved")
    fs.rm("b[1]")
    assert fs.cat("*") == {"a1": b"plain", "b1": b"", "copied": b"odd", "moved": b"odd"}
    assert (tmp_path / "got").read_bytes() == b"odd"


def test_moves_lose_nothing(fs):
    fs.pipe({"d/a": b"1", "d/b": b"2", "other/a": b"3"})
    fs.mv("d/*", "d/")
    fs.mv("d/a", "d//a")
    with pytest.raises(errors.InvalidArgumentError, match="into itself"):
        fs.mv("d", "d/inside", recursive=True)
    with pytest.raises(errors.InvalidArgumentError, match="one name"):
        fs.mv(["d/a", "other/a"], "all/")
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


TREE = ["d/a", "d/b.txt", "d/s/c", "e/a", "e/s/kept"]


@pytest.mark.parametrize("scheme", ["file", "mem"])
@pytest.mark.parametrize("target", ["new", "new/", "out", "out/"])
@pytest.mark.parametrize(
    "source", ["d/a", "d", "d/", "d/*", "d/**", "d/*.txt", "[de]/a", ["d/a"], ["d/a", "d/s/c"]]
)
def test_a_move_puts_files_where_a_copy_would(scheme, source, target, tmp_path, mem_root):
    fs, outcomes = as_fsspec(scheme), []
    for verb in ("copy", "mv"):
        top = fs._strip_protocol(f"{tmp_path if scheme == 'file' else mem_root}/{verb}")
        fs.pipe({f"{top}/{name}": name.encode() for name in [*TREE, "out/s/old"]})
        given = [f"{top}/{s}" for s in source] if isinstance(source, list) else f"{top}/{source}"
        getattr(fs, verb)(given, f"{top}/{target}", recursive=True)
        outcomes.append({path[len(top) + 1 :]: fs.cat_file(path) for path in fs.find(top)})
    copied, moved = outcomes
    sources = {data.decode() for name, data in copied.items() if name != data.decode()}
    assert sources and moved == {name: copied[name] for name in copied.keys() - sources}


def test_a_directory_is_not_merged_into_one_that_holds_it(fs):
    fs.pipe({"d/s/x": b"1", "d/s/s/x": b"2"})
    with pytest.raises(errors.FailedPreconditionError):
        fs.mv("d/s/", "d", recursive=True)
    assert fs.cat(fs.find("d")) == {"d/s/x": b"1", "d/s/s/x": b"2"}


@pytest.mark.parametrize("doomed", ["d/**", ["d", "d/a", "d/s", "d/s/c"]])
def test_a_recursive_delete_may_name_a_directory_and_its_content(fs, doomed):
    fs.pipe(dict.fromkeys(TREE, b""))
    fs.rm(doomed, recursive=True)
    assert fs.find("") == ["e/a", "e/s/kept"]


def test_a_walk_hands_a_subdirectorys_failure_to_on_error(fs, backend):
    fs.pipe(dict.fromkeys(TREE, b""))
    backend.fail(lambda call: call.uri.endswith("d/s"))
    failures = []
    assert [top for top, _, _ in fs.walk("", on_error=failures.append)] == ["", "d", "e", "e/s"]
    assert [type(failure) for failure in failures] == [errors.UnavailableError]


def test_a_checksum_changes_with_the_content_even_if_size_and_time_do_not():
    class Timeless(MemoryFileSystem):
        def stat(self, uri):
            found = super().stat(uri)
            return FileStat(found.size, is_directory=found.is_directory)

    fs, seen = as_fsspec(Timeless()), []
    for data in (b"one", b"two"):
        fs.pipe_file("f", data)
        seen += [(fs.checksum("f"), fs.ukey("f")) for _ in range(2)]
    assert seen[0] == seen[1] and seen[1][0] != seen[2][0] and seen[1][1] != seen[2][1]


def test_a_create_only_upload_loses_to_a_file_that_arrives_meanwhile(fs, tmp_path):
    class Rival(fsspec.callbacks.Callback):
        def set_size(self, size):
            fs.pipe_file("f", b"first")

    (tmp_path / "f").write_bytes(b"second")
    with pytest.raises(FileExistsError):
        fs.put_file(str(tmp_path / "f"), "f", Rival(), mode="create")
    with pytest.raises(errors.InvalidArgumentError, match="mode 'append'"):
        fs.pipe_file("f", b"more", mode="append")
    fs.get_file("f", outfile=(content := io.BytesIO()))
    assert content.getvalue() == b"first"


def test_the_options_that_every_fsspec_filesystem_takes_are_taken(restored_registry):
    register("mem")
    assert fsspec.filesystem("mem", listings_expiry_time=1, max_paths=9) == as_fsspec("mem")


def test_a_small_object_on_s3_is_read_with_one_request(mocked_s3):
    fs = as_fsspec("s3")
    fs.pipe_file(f"{mocked_s3}/f", b"small")
    counts = tq.metrics.Reader()
    assert (fs.cat_file(f"{mocked_s3}/f"), counts.read("s3.requests")) == (b"small", 1)
