"""The engine behind `open_tensors`, `transform` and background saves."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorquay.lazy import lazy_exports

if TYPE_CHECKING:
    from tensorquay.runtime.executor import Executor
    from tensorquay.runtime.queues import FIFOQueue

__all__ = ["Executor", "FIFOQueue"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(__name__, Executor="executor", FIFOQueue="queues")
