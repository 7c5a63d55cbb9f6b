"""Background saves: snapshots, their memory, failures, exits and forks."""

import subprocess
import sys
import textwrap
import threading

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tensorquay import errors
from tensorquay.checkpoint.manager import snapshots


def state(n):
    return {"w": np.full(1024, n, np.int64)}


@pytest.fixture
def allocations(monkeypatch):
    sizes, allocate = [], snapshots.allocate_staging
    monkeypatch.setattr(snapshots, "allocate_staging", lambda n: sizes.append(n) or allocate(n))
    return sizes


class Streamed:
    shape, dtype = (2, 3), np.dtype(np.int8)

    def __init__(self):
        self.rows = np.arange(6, dtype=np.int8).reshape(2, 3)

    def __tensorquay_blocks__(self):
        return iter(self.rows)


def test_what_is_saved_is_the_state_at_the_call(uri, hold, monkeypatch):
    monkeypatch.setattr(snapshots, "_PIECE_SIZE", 100)
    monkeypatch.setattr(snapshots, "_PARALLEL_FROM", 0)
    arrays = {
        "wide": np.arange(600.0).reshape(1, 2, 300),
        "strided": np.arange(600).reshape(20, 30).T[::2],
        "swapped": np.arange(7, dtype=">i4"),
        "narrow": np.arange(3).astype(ml_dtypes.bfloat16),
        "scalar": np.array(3.5),
        "empty": np.zeros((0, 3)),
    }
    expected = {name: array.copy() for name, array in arrays.items()}
    live = {"arrays": arrays, "history": [1, 2], "streamed": Streamed()}
    metrics, metadata = {"loss": np.array(1.0)}, {"phase": "warm"}
    gate = hold("open_write", ".lease")
    with tq.CheckpointManager(uri) as run:
        run.save(1, live, metrics=metrics, metadata=metadata, background=True)
        for array in (*arrays.values(), live["streamed"].rows, metrics["loss"]):
            array[...] = 0
        live["history"].append(3), arrays.clear(), metadata.clear()
        gate.open()
    saved = run.restore()
    assert saved["history"] == [1, 2]
    assert saved["streamed"].tolist() == [[0, 1, 2], [3, 4, 5]]
    for name, array in expected.items():
        assert saved["arrays"][name].tolist() == array.tolist()
    assert (run.info(1).metrics, run.info(1).metadata) == ({"loss": 1.0}, {"phase": "warm"})


def test_staging_is_reused_and_holds_a_tie_once(uri, allocations):
    with tq.CheckpointManager(uri) as run:
        for step in range(3):
            tied = state(step)["w"]
            run.save(step, {"a": tied, "b": tied}, background=True)
    assert allocations == [8192]
    saved = run.restore(1)
    assert saved["a"] is saved["b"] and saved["a"][0] == 1


def test_saves_in_flight_are_bounded(uri, hold, allocations):
    gate = hold("close", ".safetensors")
    with tq.CheckpointManager(uri, max_in_flight=2) as run:
        run.save(1, state(1), background=True)
        run.save(2, state(2), background=True)
        gate.reached()
        assert run.steps() == []
        opener = threading.Thread(target=gate.open)
        opener.start()
        run.save(3, state(3), background=True)
        assert 1 in run.steps()
        opener.join()
    assert len(allocations) == 2
    assert [run.restore(step)["w"][0] for step in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("noticed_by", ["save", "background save", "wait", "close"])
def test_a_failure_is_raised_once_and_stops_what_is_behind_it(uri, hold, noticed_by, caplog):
    run = tq.CheckpointManager(uri, keep_last=1, max_in_flight=2)
    run.save(1, state(1))
    gate = hold("close", ".safetensors")
    run.save(2, state(2), background=True)
    run.save(3, state(3), background=True)
    gate.open(failing=True)
    assert run.restore()["w"][0] == 1
    assert "step-000000002 failed" in caplog.text
    with pytest.raises(errors.UnavailableError, match="step-000000003 was queued behind it"):
        if noticed_by.endswith("save"):
            run.save(4, state(4), background=noticed_by != "save")
        else:
            getattr(run, noticed_by)()
    run.wait()
    assert run.steps() == [1]
    if noticed_by != "close":
        run.save(2, state(2), background=True)
        run.close()
        assert run.steps() == [2]


def python(tmp_path, script):
    prelude = """
        import atexit, os, sys, threading
        atexit.register(print, "an earlier hook ran")
        import numpy as np
        import tensorquay as tq
        faulty = tq.testing.FaultyFileSystem(tq.filesystems.LocalFileSystem())
        tq.register_filesystem("faulty", faulty)
        run = tq.CheckpointManager("faulty://" + sys.argv[1])
    """
    code = textwrap.dedent(prelude) + textwrap.dedent(script)
    return subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)


@pytest.mark.parametrize("fails", [False, True])
def test_exit_waits_for_a_save_and_reports_its_failure(tmp_path, fails):
    result = python(
        tmp_path,
        f"""
        def after_the_script(call):
            if call.operation == "close":
                threading.main_thread().join()
                return {fails}
        faulty.fail(after_the_script)
        run.save(1, np.ones(3), background=True)
        del run
        """,
    )
    assert (result.returncode, result.stdout) == (int(fails), "an earlier hook ran\n")
    assert result.stderr.count("Traceback") == int(fails)
    assert tq.CheckpointManager(tmp_path).steps() == ([] if fails else [1])


def test_a_forked_child_leaves_its_parents_save_alone(tmp_path):
    result = python(
        tmp_path,
        """
        reached, go = threading.Event(), threading.Event()
        def hold(call):
            if call.operation == "append" and not reached.is_set():
                reached.set()
                go.wait()
        faulty.fail(hold)
        run.save(1, np.ones(3), background=True)
        reached.wait()
        before = faulty.count()
        for closing in (False, True):
            if not (child := os.fork()):
                if closing:
                    run.close()
                sys.exit(faulty.count() - before + threading.active_count() - 1)
            assert os.waitpid(child, 0)[1] == 0
        names = os.listdir(sys.argv[1] + "/step-000000001")
        go.set()
        assert [name[:6] for name in names] == [".lease"]
        """,
    )
    assert result.returncode == 0, result.stderr
    assert tq.CheckpointManager(tmp_path).restore().tolist() == [1, 1, 1]
