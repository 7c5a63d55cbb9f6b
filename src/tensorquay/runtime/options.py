"""Run options: how graphs are optimized, compiled and traced, for one thread and one block."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tensorquay.filesystems import uris
from tensorquay.runtime.optimizer import checked_switches
from tensorquay.runtime.passes import PASSES
from tensorquay.runtime.timeline import Timeline, saved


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
def using(options: RunOptions) -> Iterator[None]:
    """Makes `options` this thread's for the block, as when it does another thread's work."""
    outer, _local.options = _local.options, options
    try:
        yield
    finally:
        _local.options = outer


@contextlib.contextmanager
def run_options(
    *,
    passes: Mapping[str, bool] | bool | None = None,
    jit: bool | None = None,
    trace: uris.UriLike | None = None,
) -> Iterator[None]:
    """Sets this thread's options for the block. One that is left out keeps its value.

    `passes` switches built-in passes by name, or all of them. `jit` compiles traced functions with
    XLA. `trace` is where to save the full trace at the end, even after a failure.
    """
    outer = _local.options
    switches = dict.fromkeys(PASSES, passes) if isinstance(passes, bool) else passes or {}
    chosen = {**outer.passes, **checked_switches(switches)}
    with (
        contextlib.nullcontext(outer.timeline) if trace is None else saved(trace) as timeline,
        using(RunOptions(chosen, outer.jit if jit is None else jit, timeline)),
    ):
        yield
