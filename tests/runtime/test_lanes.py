import threading

import pytest

from tensorquay import errors
from tensorquay.runtime.lanes import Lanes, join_all


def fail(lane):
    raise errors.DataLossError("the cause")


def test_lanes_run_at_the_same_time_and_start_does_not_block():
    everyone = threading.Barrier(4)
    lanes = Lanes()
    lanes.start([lambda lane: (everyone.wait(), lane.index)[1]] * 3)
    everyone.wait()
    assert lanes.join() == [0, 1, 2]


def test_a_second_start_and_a_second_join_raise():
    lanes = Lanes()
    lanes.start([lambda lane: 1])
    with pytest.raises(errors.FailedPreconditionError, match="not been joined"):
        lanes.start([lambda lane: 2])
    assert lanes.join() == [1]
    with pytest.raises(errors.FailedPreconditionError, match="nothing was started"):
        lanes.join()


def test_one_failure_cancels_the_rest_and_is_what_join_raises():
    lanes = Lanes()
    lanes.start([lambda lane: lane.receive("never"), fail])
    with pytest.raises(errors.DataLossError, match="the cause"):
        lanes.join()


def test_a_step_id_scopes_the_rendezvous():
    sender, receiver, stranger = Lanes(), Lanes(), Lanes()
    sent = threading.Event()
    sender.start([lambda lane: (lane.send("key", 5), sent.set())], step_id=1)
    sent.wait()
    stranger.start([lambda lane: lane.receive("key", timeout=0)], step_id=2)
    with pytest.raises(errors.DeadlineExceededError):
        stranger.join()
    receiver.start([lambda lane: lane.receive("key")], step_id=1)
    assert join_all([sender, receiver])[1] == [5]
    with pytest.raises(errors.InvalidArgumentError, match="reserved"):
        sender.start([fail], step_id=-1)


def test_all_are_joined_after_a_failure_and_the_step_id_is_free_again():
    first, second = Lanes(), Lanes()
    first.start([fail], step_id=3)
    second.start([lambda lane: lane.receive("never")], step_id=3)
    with pytest.raises(errors.DataLossError):
        join_all([first, second])
    second.start([lambda lane: "again"], step_id=3)
    assert second.join() == ["again"]
