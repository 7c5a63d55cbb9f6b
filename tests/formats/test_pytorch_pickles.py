"""PyTorch files, without torch."""

import io
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest

import tensorquay as tq
from tensorquay import errors
from tensorquay.formats.pytorch import pickles

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def archive(data, storage=b""):
    """The bytes of a PyTorch zip file with this pickle."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as file:
        file.writestr("m/data.pkl", data)
        file.writestr("m/data/0", storage)
    return out.getvalue()


def literal(value):
    return pickle.dumps(value, 0)[:-1].replace(b"p0\n", b"")


def view(offset, shape, strides, count=4):
    """The pickle instructions for a view of storage 0, which holds `count` bytes."""
    storage = b"(Vstorage\nctorch\nByteStorage\nV0\nVcpu\n" + literal(count) + b"tQ"
    layout = b"".join(map(literal, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"I00\n}tR"


@pytest.fixture
def load(mem_root, put):
    return lambda data, **options: tq.load(
        put(f"{mem_root}/m.pt", archive(data, b"abcd")), **options
    )


@pytest.mark.parametrize("name", ["state.pt", "state-before-1.6.pt"])
def test_nested_state_views_and_ties_return(root, copy_sample, name):
    state = tq.load(copy_sample(name, f"{root}/weights.safetensors"))
    model = state["model"]
    assert model["tied"] is model["weight"]
    for key, array in {"weight": GRID, "transposed": GRID.T, "corner": GRID[1:, ::2]}.items():
        np.testing.assert_array_equal(model[key], array, strict=True)
    assert (model["half"].dtype.name, model["half"].tolist()) == ("bfloat16", [1.5, -2])
    assert state["step"] == 7
    assert state["args"] == {"size": (3, 4), "dtype": "torch.float16", "tags": ["a"]}
    assert (state["rng"][0], state["rng"][1].tolist(), state["rng"][2]) == ("MT", [0, 1, 2], 0.5)
    assert state["rng"][1].flags.writeable


def test_keys_slices_and_into_work(mem_root, copy_sample):
    uri = copy_sample("state.pt", f"{mem_root}/m.pt")
    target = np.zeros((2, 2), np.float32)
    tq.load(uri, keys=["model.corner"], into={"model": {"corner": target}})
    np.testing.assert_array_equal(target, GRID[1:, ::2])
    with tq.open_tensors(uri) as tensors:
        np.testing.assert_array_equal(tensors["model.transposed"][1:3], GRID.T[1:3])


@pytest.mark.parametrize("name", ["state.pt", "state-before-1.6.pt"])
def test_an_open_file_can_be_pickled(tmp_path, copy_sample, name):
    with tq.open_tensors(copy_sample(name, tmp_path / "m.pt")) as tensors:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(tensors))["model.weight"], GRID)


def test_checksums_are_checked_where_torch_wrote_them(mem_root, sample, put):
    grid = GRID.tobytes()

    def altered(name, old=grid):
        return put(f"{mem_root}/{name}", sample(name).replace(old, old[::-1]))

    assert not tq.verify(put(f"{mem_root}/m.pt", sample("state.pt"))).unverified
    with pytest.raises(errors.DataLossError, match="tensor 'model.*CRC32"):
        tq.load(altered("state.pt"))
    with pytest.raises(errors.DataLossError, match="pickle does not match"):
        tq.load(altered("state.pt", b"corner"))
    assert tq.verify(altered("no-crc.pt")).unverified == ("weight",)


def test_a_repacked_and_compressed_file_is_read(mem_root, sample, put):
    out = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(sample("state.pt"))) as old,
        zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    state = tq.load(put(f"{mem_root}/m.pt", out.getvalue()))
    np.testing.assert_array_equal(state["model"]["transposed"], GRID.T)


def test_a_foreign_object_is_named_and_only_a_whole_load_is_refused(mem_root, copy_sample, cli):
    uri = copy_sample("foreign.pt", f"{mem_root}/m.pt")
    with pytest.raises(errors.UnimplementedError, match=r"fractions.Fraction at state\['ratio'\]"):
        tq.load(uri)
    assert list(tq.load(uri, keys=lambda name: True)) == ["weight"]
    assert tq.verify(uri).verified == ("weight",)
    assert cli("inspect", uri).status == 0


def test_nothing_in_a_pickle_is_imported_or_called(load, tmp_path):
    target = tmp_path / "made"
    data = b"(cos\nmkdir\n(" + literal(str(target)) + b"tRctabnanny\ncheck\n" + view(0, (2,), (1,))
    with pytest.raises(errors.UnimplementedError, match=r"os\.mkdir.*tabnanny\.check"):
        load(data + b"l.")
    assert load(data + b"l.", keys=["2"])[2].tobytes() == b"ab"
    assert not target.exists()
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize("protocol", range(6))
def test_every_pickle_protocol_is_read(load, protocol):
    shared = [1.5, None]
    state = {"a": shared, "b": shared, 3: (True, "é", b"\xff", -(2**70)), "array": np.int8([1])}
    assert load(pickle.dumps(state, protocol)) == state


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ((3, (2,), (1,)), "past the end"),
        ((0, (2,), (4,)), "past the end"),
        ((3, (2,), (-1,)), "strides"),
        ((-1, (1,), (1,)), "offset"),
        ((0, (-1,), (1,)), "shape"),
        ((0, (1,) * 33, (1,) * 33), "rank"),
        ((0, (8,), (1,), 8), "storage has 4 bytes"),
    ],
)
def test_a_view_stays_inside_its_storage(load, layout, cause):
    with pytest.raises(errors.DataLossError, match=cause):
        load(view(*layout) + b".")


def test_views_cannot_outgrow_the_file_without_limit(load):
    assert load(view(1, (1000,), (0,)) + b".").tobytes() == b"b" * 1000
    many = b"".join(view(0, (2**24 + n,), (0,)) for n in range(100))
    for data in (view(0, (2**40,), (0,)), b"(" + many + b"l"):
        with pytest.raises(errors.ResourceExhaustedError, match="expanded or overlapping"):
            load(data + b".")


def doubled(value, kind=list):
    for _ in range(50):
        value = kind([value, value])
    return pickle.dumps(value, 2)


COLLIDING = b"(" + b"".join(literal(n * (2**61 - 1)) + b"N" for n in range(5000)) + b"d."


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (doubled([]), "shared references"),
        (b"}" + doubled(1, tuple)[2:-1] + b"Ns.", "shared references"),
        (pickle.dumps(["x" * 100_000] * 100_000, 2), "shared references"),
        (b"}" + literal("k" * 100_000) + b"(" + view(0, (), ()) + b"2" * 50_000 + b"ls.", "shared"),
        (COLLIDING, "collide"),
        (b"Nr\xff\xff\xff\x7f.", "out of turn"),
        (b"\x8e" + (2**62).to_bytes(8, "little") + b"x.", "incomplete"),
    ],
    ids=["lists", "key", "text", "names", "hashes", "memo", "length"],
)
def test_a_pickle_that_would_blow_up_is_refused(load, data, cause):
    with pytest.raises(errors.DataLossError, match=cause):
        load(data)


def test_too_many_instructions_are_refused(load, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_STEPS", 100)
    with pytest.raises(errors.DataLossError, match="limit of 100 instructions"):
        load(b"(" + b"]" * 200 + b"l.")


@pytest.mark.parametrize("data", [b"]q\x00h\x00a.", b"N" + b"\x85" * 50_000 + b"."], ids=len)
def test_circular_and_very_deep_values_are_left_out(load, data):
    with pytest.raises(errors.UnimplementedError, match="circular or very deep"):
        load(data)


def test_a_directory_gives_its_pytorch_model_or_its_shards(root, put):
    def shard(name, offset):
        return archive(b"}" + literal(name) + view(offset, (1,), (1,)) + b"s.", b"abcd")

    files = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    for offset, (name, file) in enumerate(files.items()):
        put(f"{root}/many/{file}", shard(name, offset))
    put(f"{root}/many/pytorch_model.bin.index.json", json.dumps({"weight_map": files}).encode())
    assert tq.load(f"{root}/many") == {"a": ord("a"), "b": ord("b")}
    put(f"{root}/one/training_args.bin", b"")
    with pytest.raises(errors.NotFoundError, match="by its own: 'training_args.bin'"):
        tq.load(f"{root}/one")
    put(f"{root}/one/pytorch_model.bin", shard("c", 2))
    assert tq.load(f"{root}/one") == {"c": ord("c")}
    tq.save(f"{root}/one", {"newer": GRID})
    assert list(tq.load(f"{root}/one")) == ["newer"]
