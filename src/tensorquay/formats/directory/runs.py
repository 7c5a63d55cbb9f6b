"""How the checkpoint directories of a training run are named."""

from __future__ import annotations

import re

STEP_PREFIX = "step-"

_NAME = re.compile(STEP_PREFIX + r"([0-9]{9}|[1-9][0-9]{9,18})")


def step_name(step: int) -> str:
    """The name of a step's directory. The zeros make other tools list steps in order."""
    return f"{STEP_PREFIX}{step:09d}"


def step_number(name: str) -> int | None:
    """The step that has a directory of this name, if any."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None
