"""Saves that run behind the training loop, and making sure that their failures are heard."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tensorquay.checkpoint.manager.snapshots import Staging
from tensorquay.formats.contents import Contents
from tensorquay.runtime.executor import Executor, Future

_log = logging.getLogger("tensorquay")


class _Save(NamedTuple):
    uri: str
    staging: Staging
    future: Future[None]


class BackgroundSaves:
    """Runs saves in order, each from a snapshot, with at most `limit` snapshots alive.

    A failure drops the saves behind it. It is raised once, by `submit`, `check` or `wait`, or else
    at exit; after that saves are taken again. A forked child starts with none in flight.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reset()

    def _reset(self) -> None:
        self._executor = Executor()
        self._in_flight: deque[_Save] = deque()
        self._idle: list[Staging] = []

    def submit(self, uri: str, contents: Contents, write: Callable[[Contents], None]) -> None:
        """Waits for room, takes a snapshot of `contents`, and queues `write` of it."""
        self._settle(self._limit - 1)
        staging = self._idle.pop() if self._idle else Staging()
        snapshot = staging.snapshot(contents)
        _unsettled.add(self)
        try:
            future = self._executor.submit(_logging_failure, uri, write, snapshot)
        except Exception:  # an earlier save failed during the snapshot
            self.wait()
            raise
        self._in_flight.append(_Save(uri, staging, future))

    def check(self) -> None:
        """Raises the failure of a save that has ended."""
        self._settle(self._limit)

    def wait(self) -> None:
        """Blocks until every save has ended; then as `check`."""
        self._settle(0)

    def drain(self) -> None:
        """Blocks until every save has ended, and leaves a failure for later."""
        if self._in_flight:
            with contextlib.suppress(Exception):
                self._in_flight[-1].future.result()

    def close(self) -> None:
        """As `wait`, and frees the staging memory."""
        try:
            self.wait()
        finally:
            self._idle.clear()

    def _settle(self, most: int) -> None:
        """Takes the outcome of each save that has ended, waiting until `most` or fewer remain."""
        saves = self._in_flight
        while saves and (len(saves) > most or saves[0].future.done()):
            try:
                saves[0].future.result()
            except BaseException as failure:
                if saves[0].future.done() and self._is_failure(failure):
                    self._abandon(failure)
                raise
            self._idle.append(saves.popleft().staging)
        if not saves:
            _unsettled.discard(self)

    def _is_failure(self, raised: BaseException) -> bool:
        """Whether `raised` came from a save, and not from a signal that interrupted the wait."""
        try:
            self._executor.check()
        except BaseException as failure:
            return failure is raised
        return False

    def _abandon(self, failure: BaseException) -> None:
        failed, *dropped = self._in_flight
        failure.add_note(f"This was the background save of {failed.uri}.")
        for save in dropped:
            failure.add_note(f"{save.uri} was queued behind it, and has not been saved.")
        self._idle += [save.staging for save in self._in_flight]
        self._in_flight.clear()
        self._executor.clear_error()
        _unsettled.discard(self)


def _logging_failure(uri: str, write: Callable[[Contents], None], contents: Contents) -> None:
    try:
        write(contents)
    except Exception as failure:
        # The next save may be hours away, and the process may be killed first.
        _log.error("the background save of %s failed: %s", uri, failure)
        raise


_unsettled: set[BackgroundSaves] = set()  # strong, so that dropping a manager hides nothing


@atexit.register
def _settle_at_exit() -> None:
    failed = False
    for saves in list(_unsettled):
        try:
            saves.wait()
        except Exception as failure:
            traceback.print_exception(failure)
            failed = True
    if failed:
        _exit_with_failure()


def _exit_with_failure() -> None:
    """Makes the exit status 1, which raising from an exit hook does not."""
    import ctypes

    try:
        # The C library calls these, last first, once Python has run its other hooks and shut down.
        libc = ctypes.CDLL(None)
        register = libc["__cxa_atexit"]
        if not register(libc["_exit"], ctypes.c_void_p(1), None):
            register(libc["fflush"], None, None)
            return
    except (OSError, AttributeError, TypeError):
        pass
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)


def _forget_parents_saves() -> None:
    while _unsettled:
        _unsettled.pop()._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_saves)
