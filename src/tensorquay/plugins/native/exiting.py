"""Work that must follow every `atexit` handler, and come before Python finalizes.

A program's own handler may save a last checkpoint, so plugins must still work for it, whenever it
was registered. `atexit` drops its handlers' arguments only once they have all run, which is the
moment wanted.
"""

from __future__ import annotations

import atexit
import enum
from collections.abc import Callable


class Stage(enum.IntEnum):
    """Each stage may still use what the later ones shut down."""

    TENSORFLOW = enum.auto()
    WRITERS = enum.auto()
    PLUGINS = enum.auto()


_jobs: dict[Stage, Callable[[], None]] = {}


class _Trigger:
    armed = False  # multiprocessing drops the handlers of a forked child without running them

    def arm(self) -> None:
        self.armed = True

    def __del__(self) -> None:
        if self.armed:
            for stage in sorted(_jobs):
                _jobs[stage]()


def at_exit(stage: Stage, job: Callable[[], None]) -> None:
    """Makes `job` the work of `stage`."""
    if not _jobs:
        atexit.register(_Trigger().arm)
    _jobs[stage] = job
