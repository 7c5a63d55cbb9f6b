import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import tensorquay as tq

MIB = 1 << 20
W = np.arange(4 * MIB, dtype=np.int32).reshape(64, 256, 256)


@pytest.fixture
def uri(mem_root):
    tq.save(f"{mem_root}/w.safetensors", {"w": W, "s": np.array(1.5)}, metadata={"by": "me"})
    return f"{mem_root}/w.safetensors"


def test_opening_and_arithmetic_read_headers_only(uri):
    reader = tq.metrics.Reader()
    with tq.open_tensors(uri) as f:
        assert (list(f), len(f), f.metadata) == (["w", "s"], 2, {"by": "me"})
        assert ("w" in f, "x" in f, f.get("x")) == (True, False, None)
        result = (f["w"] * 2)[3].T
        assert (result.shape, result.dtype) == ((256, 256), np.int32)
        assert result.debug_info().dimensions == (256, 256)
        assert reader.read("tensors.reads") == 0
        np.testing.assert_array_equal(result, (W * 2)[3].T)
        assert reader.read("tensors.bytes", direction="read") == MIB
        assert float(f["s"] + 1) == 2.5


@pytest.mark.parametrize(
    "index",
    [
        np.s_[8:12],
        np.s_[-1],
        np.s_[11:7:-1, ::-5, 3],
        np.s_[5, None, ..., 2],
        np.s_[3:3],
        (1, 2, 3),
    ],
)
def test_only_the_slice_is_fetched_and_it_is_the_callers_own(uri, index):
    reader = tq.metrics.Reader()
    with tq.open_tensors(uri) as f:
        part = np.asarray(f["w"][index])
    np.testing.assert_array_equal(part, W[index], strict=True)
    assert part.flags.writeable
    assert part.flags.c_contiguous
    assert reader.read("tensors.bytes", direction="read") <= MIB


def test_a_missing_name_and_use_after_close_are_clear_errors(uri):
    with tq.open_tensors(uri) as f:
        w, doubled = f["w"], f["w"] * 2
        with pytest.raises(KeyError, match="no tensor named 'x'"):
            f["x"]
    for use in (lambda: np.asarray(w), lambda: np.asarray(w[0]), doubled.numpy, lambda: f["w"]):
        with pytest.raises(tq.errors.ClosedError, match="'w' .* is closed"):
            use()


def test_a_fresh_process_slices_a_pickled_checkpoint_and_knows_bfloat16(tmp_path):
    program = (
        "import pickle, sys; w = pickle.load(sys.stdin.buffer)['w'];"
        "print((w[1] * 2).tolist(), w.astype('bfloat16').dtype)"
    )
    tq.save(tmp_path / "w.safetensors", {"w": np.array([[1, 2], [3, 4]])}, durable=False)
    with tq.open_tensors(tmp_path / "w.safetensors") as f:
        assert f["w"][0].tolist() == [1, 2]
        output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(f))
    assert output.strip() == b"[6, 8] bfloat16"


def test_a_damaged_slice_is_caught_unless_verification_is_off(tmp_path):
    path = tmp_path / "w.safetensors"
    tq.save(path, {"w": W[:8]}, durable=False)
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with tq.open_tensors(path) as f, tq.open_tensors(path, verify=False) as unchecked:
        np.testing.assert_array_equal(f["w"][0], W[0])
        with pytest.raises(tq.errors.DataLossError, match="'w'"):
            np.asarray(f["w"][-1, 0])
        assert int(unchecked["w"][-1, -1, -1]) < 0


def test_save_streams_a_deferred_tensor_far_larger_than_what_it_holds(uri, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorquay.runtime.streaming.evaluation._BUDGET", 8 * MIB)
    with tq.open_tensors(uri) as f:
        tracemalloc.start()
        tq.save(tmp_path / "out.safetensors", {"w": f["w"] * 0.5, "s": f["s"]}, durable=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 12 * MIB
    np.testing.assert_array_equal(tq.load(tmp_path / "out.safetensors")["w"], W * 0.5)
