"""Forked children and pickles, as data loaders use them."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import warnings
from collections.abc import Callable
from typing import TypeVar
from unittest import SkipTest

from tensorquay import errors
from tensorquay.testing.conformance.sandbox import Sandbox, Topic, equal, expect, need, noise

TOPIC = Topic("process")

_PATIENCE = 30  # seconds; a child that needs longer has inherited a lock or a dead thread

_Value = TypeVar("_Value")


def _in_child(job: Callable[[], None]) -> None:
    """Runs `job` in a forked child, and fails if it does."""
    if not hasattr(os, "fork"):
        raise SkipTest("this system has no fork")
    receiving, sending = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # forking beside threads is what is being tested
        child = os.fork()
    if child == 0:
        try:
            job()
            os.write(sending, b"ok")
        except BaseException as failure:
            os.write(sending, repr(failure).encode()[:4000])
        finally:
            os._exit(0)
    os.close(sending)
    try:
        ready = select.select([receiving], [], [], _PATIENCE)[0]
        report = os.read(receiving, 4096).decode(errors="replace") if ready else "it hung"
    finally:
        os.close(receiving)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    expect(report == "ok", f"in a forked child: {report or 'it crashed'}")


def _pickled(value: _Value) -> _Value:
    try:
        data = pickle.dumps(value)
    except (TypeError, AttributeError, ValueError, pickle.PicklingError) as cause:
        raise SkipTest(f"{type(value).__name__} cannot be pickled: {cause}") from cause
    copy: _Value = pickle.loads(data)
    return copy


@TOPIC.check
def child_reads(box: Sandbox) -> None:
    data = noise(5000)
    with box.fs.open_read(box.put("f", data)) as file:

        def read() -> None:
            equal(file.read(4000, 100), data[4000:4100], "a read through the parent's reader")
            box.holds("f", data, "opened afresh")

        equal(file.read(0, 10), data[:10], "a read before the fork")
        _in_child(read)
        read()


@TOPIC.check
def child_leaves_its_parents_write_alone(box: Sandbox) -> None:
    need(box.can.atomic_write, "atomic_write")
    with box.fs.open_write(box.put("f", b"GOOD")) as file:

        def meddle() -> None:
            with contextlib.suppress(errors.Error):
                file.append(b"child")
            with contextlib.suppress(errors.Error):
                file.close()
            file.abort()

        file.append(b"before ")
        _in_child(meddle)
        box.holds("f", b"GOOD", "after a child closed its parent's writer")
        file.append(b"after")
    box.holds("f", b"before after", "after a child aborted its parent's writer")


@TOPIC.check
def pickled_filesystem_reads(box: Sandbox) -> None:
    box.put("f")
    Sandbox(_pickled(box.fs), box.root).holds("f", b"data", "through a pickled filesystem")


@TOPIC.check
def pickled_reader_reads(box: Sandbox) -> None:
    with box.fs.open_read(box.put("f", b"0123456789")) as file:
        copy = _pickled(file)
    with copy:
        equal(copy.read(3, 4), b"3456", "a read through a pickled reader")
