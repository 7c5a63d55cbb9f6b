"""``tensorquay checkpoints`` lists a run whatever its clock said."""

from unittest import mock

import tensorquay as tq


def test_a_time_that_is_no_date_is_shown_as_it_is(mem_root, cli):
    with mock.patch("time.time", return_value=1.8e18):
        tq.CheckpointManager(mem_root).save(7, {"epoch": 1})
    result = cli("checkpoints", mem_root)
    assert result.status == 0
    assert "1.8e+18" in result.out
