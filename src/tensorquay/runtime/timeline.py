"""The full trace: what each thread did and when, as Chrome trace JSON."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from tensorquay.filesystems import uris
from tensorquay.plugins.registry import get_filesystem


class Timeline:
    """Collects spans from any thread. Perfetto and chrome://tracing open the saved file."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._origin = time.perf_counter()

    @contextlib.contextmanager
    def span(self, name: str, category: str, **details: object) -> Iterator[None]:
        """Records the block. The engine's categories are "io", "compute" and "plan"."""
        start = time.perf_counter()
        try:
            yield
        finally:
            times = {"ts": (start - self._origin) * 1e6, "dur": (time.perf_counter() - start) * 1e6}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self.events.append(
                {"name": name, "cat": category, "ph": "X", **times, **place, "args": details}
            )


@contextlib.contextmanager
def saved(uri: uris.UriLike) -> Iterator[Timeline]:
    """A timeline that is saved after the block, even one that fails. A bad `uri` is found first."""
    timeline = Timeline()
    file = get_filesystem(uri).open_write(uris.as_uri(uri))
    try:
        yield timeline
    finally:
        with file:
            file.append(json.dumps({"traceEvents": timeline.events}).encode())


_NOTHING = contextlib.nullcontext()


def span(
    timeline: Timeline | None, name: str, category: str, **details: object
) -> contextlib.AbstractContextManager[None]:
    """`Timeline.span`, or nothing where no trace is being taken."""
    return _NOTHING if timeline is None else timeline.span(name, category, **details)
