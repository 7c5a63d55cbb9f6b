import os
import subprocess
import sys
import threading

import pytest

from tensorquay import errors
from tensorquay.runtime import Executor


def fail():
    raise errors.DataLossError("the cause")


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_jobs_run_in_order(asynchronous):
    ran = []
    with Executor(asynchronous=asynchronous) as executor:
        for number in range(100):
            executor.submit(ran.append, number)
        executor.wait()
        assert ran == list(range(100))
        worker = executor.submit(threading.current_thread).result()
    assert (worker is not threading.current_thread()) == asynchronous


def test_a_failure_discards_pending_jobs_and_refuses_new_ones_until_cleared(gate):
    ran = []
    with Executor() as executor:
        executor.submit(gate.wait)
        executor.submit(fail)
        discarded = executor.submit(ran.append, "discarded")
        gate.set()
        for call in (executor.wait, discarded.result, lambda: executor.submit(ran.append, "new")):
            with pytest.raises(errors.DataLossError, match="the cause"):
                call()
        executor.clear_error()
        executor.submit(ran.append, "later")
    assert ran == ["later"]


def test_a_synchronous_failure_goes_to_the_submitter_and_is_not_kept():
    with Executor(asynchronous=False) as executor:
        with pytest.raises(errors.DataLossError):
            executor.submit(fail)
        assert executor.submit(int, "3").result() == 3


def test_close_raises_a_failure_only_if_nobody_saw_it():
    unseen, seen = Executor(), Executor()
    unseen.submit(fail)
    with pytest.raises(errors.DataLossError):
        unseen.close()
    unseen.close()
    with pytest.raises(errors.DataLossError):
        seen.submit(fail).result()
    seen.close()
    with pytest.raises(errors.ClosedError):
        seen.submit(print)


def test_waiting_has_a_deadline_and_cancel_spares_the_running_job(gate):
    with Executor() as executor:
        running, queued = executor.submit(gate.wait), executor.submit(fail)
        for wait in (executor.wait, running.result):
            with pytest.raises(errors.DeadlineExceededError):
                wait(timeout=0)
        executor.cancel()
        gate.set()
        assert running.result() is True
        with pytest.raises(errors.CancelledError):
            queued.result()


def test_a_job_that_waits_for_its_own_executor_fails_rather_than_hangs():
    with Executor() as executor, pytest.raises(errors.FailedPreconditionError, match="its own"):
        executor.submit(executor.wait).result()


def test_exit_waits_for_jobs_and_reports_a_failure_that_nobody_saw():
    program = (
        "import threading; from tensorquay.runtime import Executor; e = Executor();"
        "e.submit(threading.main_thread().join); e.submit(print, 'ran'); e.submit(int, 'x')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "ran\n"
    assert "ValueError" in done.stderr
    assert "nothing waited" in done.stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_run_or_wait_for_its_parents_jobs(gate):
    with Executor() as executor:
        parents = executor.submit(gate.wait)
        if (child := os.fork()) == 0:
            try:
                os._exit(executor.submit(int, 7 * parents.done()).result(timeout=10))
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        gate.set()
    assert status == 7


def test_a_cancel_does_not_end_a_wait_for_the_running_job(gate, monkeypatch):
    executor = Executor()
    executor.submit(gate.wait)
    executor.submit(int)
    wait_for = executor._changed.wait_for

    def cancel_meanwhile(*arguments):
        if threading.current_thread() is threading.main_thread():
            executor.cancel()
        return wait_for(*arguments)

    monkeypatch.setattr(executor._changed, "wait_for", cancel_meanwhile)
    with pytest.raises(errors.DeadlineExceededError):
        executor.wait(timeout=0)
    gate.set()
    executor.close()
