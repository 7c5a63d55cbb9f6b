"""Run options: how graphs are optimized, compiled and traced, for one thread and one block."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tensorquay.filesystems import uris
from tensorquay.runtime.optimizer import check_pass_names
from tensorquay.runtime.passes import PASSES
from tensorquay.runtime.timeline import Timeline


@dataclass(frozen=True)
class RunOptions:
    """The options in force."""

    passes: Mapping[str, bool] = field(default_factory=dict)
    jit: bool = False
    timeline: Timeline | None = None


class _Local(threading.local):
    options = RunOptions()


_local = _Local()


def current() -> RunOptions:
    return _local.options


@contextlib.contextmanager
def run_options(
    *,
    passes: Mapping[str, bool] | bool | None = None,
    jit: bool | None = None,
    trace: uris.UriLike | bool | None = None,
) -> Iterator[RunOptions]:
    """Sets this thread's options for the block. One that is left out keeps its value.

    `passes` switches built-in passes by name, or all of them. `jit` compiles traced functions with
    XLA. `trace` switches on the full trace: True collects it in the result's ``timeline``, and a
    URI also saves it there at the end, even after a failure.
    """
    outer = _local.options
    switches = dict.fromkeys(PASSES, passes) if isinstance(passes, bool) else passes or {}
    check_pass_names(switches)
    timeline = outer.timeline if trace is None else Timeline() if trace else None
    with contextlib.ExitStack() as cleanup:
        if timeline and trace and trace is not True:
            cleanup.enter_context(timeline.saving(trace))
        cleanup.callback(setattr, _local, "options", outer)
        _local.options = RunOptions(
            {**outer.passes, **switches}, outer.jit if jit is None else jit, timeline
        )
        yield _local.options
