"""How long to keep trying."""

from __future__ import annotations

import random
from dataclasses import dataclass

from tensorquay import errors

# Its own source, so that a retry neither disturbs a seeded program nor matches a forked sibling's.
_jitter = random.SystemRandom()


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """The limits for one request. A read that delivers some bytes starts afresh."""

    attempts: int = 10
    """If one request in four fails at random, one in a million fails ten times."""
    initial_delay: float = 0.05
    """Seconds before the first retry. It doubles each time, and up to half is taken off."""
    max_delay: float = 5.0
    deadline: float = 60.0
    """No retry starts later than this many seconds after the first failure."""

    def __post_init__(self) -> None:
        times = (self.initial_delay, self.max_delay, self.deadline)
        if not (self.attempts >= 1 and all(time >= 0 for time in times)):
            raise errors.InvalidArgumentError(
                f"{self} needs at least one attempt, and times that are not negative"
            )


def backoff(policy: RetryPolicy, failures: int) -> float:
    """Seconds to wait once a request has failed that many times."""
    ceiling = min(policy.initial_delay * 2.0 ** min(failures - 1, 64), policy.max_delay)
    return _jitter.uniform(ceiling / 2, ceiling)
