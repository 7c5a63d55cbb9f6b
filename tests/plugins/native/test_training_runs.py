"""A manager on a plugin, which cannot say that its directories are real."""

import numpy as np
import pytest

import tensorquay as tq


@pytest.mark.filterwarnings("ignore:a native plugin has no atomic create")
def test_retention_and_collection_leave_no_empty_directories(probe):
    probe.load()
    run = tq.CheckpointManager(probe.root, keep_last=1)
    for step in range(3):
        run.save(step, {"w": np.ones(2)})
    assert [path.name for path in probe.directory.iterdir()] == ["step-000000002"]
    (probe.directory / "step-000000007").mkdir()
    (probe.directory / "step-000000008").mkdir()
    probe.put("step-000000008/.lease-v1-0123456789abcdef-1", b"")
    assert [leftover.kind for leftover in run.collect(grace=0)] == ["directory", "lease"]
    assert [path.name for path in probe.directory.iterdir()] == ["step-000000002"]


@pytest.mark.filterwarnings("ignore:a native plugin has no atomic create")
def test_a_failed_save_leaves_no_empty_directory(probe):
    class Interrupted:
        shape, dtype = (1,), "float32"

        def __tensorquay_blocks__(self):
            raise KeyboardInterrupt

    probe.load()
    run = tq.CheckpointManager(probe.root)
    run.save(5, {"w": np.ones(2)})
    with pytest.raises(KeyboardInterrupt):
        run.save(6, {"w": Interrupted()})
    assert [path.name for path in probe.directory.iterdir()] == ["step-000000005"]
