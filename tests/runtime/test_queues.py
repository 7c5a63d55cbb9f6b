from datetime import timedelta

import numpy as np
import pytest

from tensorquay import errors
from tensorquay.runtime import Executor, FIFOQueue


def test_items_cross_threads_in_order_through_a_small_queue():
    queue = FIFOQueue(2)
    with Executor() as producer:
        for number in range(200):
            producer.submit(queue.enqueue, number)
        producer.submit(queue.close)
        assert list(queue) == list(range(200))


def test_dequeue_blocks_when_empty_and_enqueue_when_full():
    queue = FIFOQueue(1)
    with pytest.raises(errors.DeadlineExceededError, match="empty"):
        queue.dequeue(timeout=0)
    queue.enqueue("a")
    with pytest.raises(errors.DeadlineExceededError, match="full"):
        queue.enqueue("b", timeout=0)
    assert queue.dequeue() == "a"


def test_the_bound_in_bytes_counts_nested_arrays_and_admits_one_oversized_item():
    queue = FIFOQueue(max_bytes="100 B")
    queue.enqueue({"x": np.zeros(10), "y": (b"1234",)})
    with pytest.raises(errors.DeadlineExceededError):
        queue.enqueue("anything", size=17, timeout=0)
    queue.enqueue("anything", size=16, timeout=0)
    queue.dequeue()
    queue.dequeue()
    queue.enqueue(np.zeros(1000), timeout=0)
    with pytest.raises(errors.DeadlineExceededError):
        queue.enqueue("nothing", size=0, timeout=0)


def test_close_wakes_both_ends_and_lets_the_rest_drain():
    full, empty = FIFOQueue(1), FIFOQueue()
    full.enqueue("kept")
    enqueuing, dequeuing = Executor().submit(full.enqueue, "x"), Executor().submit(empty.dequeue)
    full.close()
    empty.close()
    with pytest.raises(errors.CancelledError):
        enqueuing.result()
    with pytest.raises(errors.OutOfRangeError):
        dequeuing.result()
    assert list(full) == ["kept"]


def test_an_error_passes_through_and_is_never_taken_for_the_end():
    queue = FIFOQueue()
    queue.enqueue(1)
    queue.close(errors.OutOfRangeError("the producer read too far"))
    for call in (lambda: list(queue), lambda: queue.enqueue(2)):
        with pytest.raises(errors.OutOfRangeError, match="too far"):
            call()


def test_a_timeout_may_be_a_duration_or_endless():
    queue = FIFOQueue()
    with pytest.raises(errors.DeadlineExceededError):
        queue.dequeue(timeout=timedelta(0))
    with Executor() as consumer:
        taken = consumer.submit(queue.dequeue, timeout=float("inf"))
        queue.enqueue(7)
        assert taken.result(timeout=float("inf")) == 7
