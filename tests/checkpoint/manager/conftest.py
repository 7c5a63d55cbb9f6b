"""A filesystem that logs and fails, and a way to hold one of its calls back."""

import threading

import pytest

import tensorquay as tq


@pytest.fixture
def faulty():
    return tq.testing.FaultyFileSystem(tq.filesystems.MemoryFileSystem())


@pytest.fixture
def uri(faulty, mount):
    """A run that does not exist yet, on `faulty`."""
    return mount(faulty) + "run"


class Gate:
    """Stops the first call that matches until `open`, and then lets it pass or fails it."""

    def __init__(self, operation, part):
        self._wanted = operation, part
        self._reached, self._opened = threading.Event(), threading.Event()
        self._failing = False

    def __call__(self, call):
        operation, part = self._wanted
        if call.operation != operation or part not in call.uri or self._reached.is_set():
            return False
        self._reached.set()
        assert self._opened.wait(30)
        return self._failing

    def reached(self):
        assert self._reached.wait(30)

    def open(self, failing=False):
        self._failing = failing
        self._opened.set()


@pytest.fixture
def hold(faulty):
    """``hold(operation, part_of_uri)`` puts a `Gate` on `faulty`."""
    gates = []

    def hold(operation, part):
        gates.append(Gate(operation, part))
        faulty.fail(gates[-1])
        return gates[-1]

    yield hold
    for gate in gates:
        gate.open()
