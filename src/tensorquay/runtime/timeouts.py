"""Timeouts as callers give them."""

from __future__ import annotations

import threading
from datetime import timedelta
from numbers import Real

from tensorquay import errors

Timeout = float | timedelta | None
"""Seconds, or a duration. None is for ever."""


def seconds(timeout: Timeout) -> float | None:
    """`timeout` as the waits of `threading` take it."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if timeout is not None and not isinstance(timeout, Real):
        raise errors.InvalidTypeError(
            f"timeout must be a number of seconds or a timedelta, not {timeout!r:.80}"
        )
    return None if timeout is None or timeout >= threading.TIMEOUT_MAX else timeout
