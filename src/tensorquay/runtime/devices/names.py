"""Device names: ``/job:localhost/replica:0/task:0/device:CPU:0``, whole or in part."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorquay import errors

_NAME = re.compile(
    r"(?:/job:(?:([a-z]\w*)|\*))?(?:/replica:(?:(\d+)|\*))?(?:/task:(?:(\d+)|\*))?"
    r"(?:/(?:device:)?(?!(?:job|replica|task|device)\b)([a-z]\w*)(?::(?:(\d+)|\*))?)?",
    re.IGNORECASE | re.ASCII,
)


class DeviceName(NamedTuple):
    """The parts of a name. None stands for any."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    number: int | None = None

    @classmethod
    def parse(cls, text: str) -> DeviceName:
        """Takes full names, and short ones such as "CPU", "cpu:0" and "/device:JAX:*"."""
        match = None
        if isinstance(text, str):
            match = _NAME.fullmatch(text if text[:1] in ("", "/") else f"/{text}")
        if match is None:
            raise errors.InvalidArgumentError(
                f"{text!r} is not a device name; one looks like 'CPU:0' or '{CPU}'"
            )
        job, replica, task, kind, number = match.groups()
        return cls(job, _int(replica), _int(task), kind and kind.upper(), _int(number))

    @property
    def complete(self) -> bool:
        return None not in self

    def matches(self, other: DeviceName) -> bool:
        return all(mine in (None, theirs) for mine, theirs in zip(self, other, strict=True))

    def __str__(self) -> str:
        place = zip(("job", "replica", "task"), self, strict=False)
        text = "".join(f"/{label}:{value}" for label, value in place if value is not None)
        number = "*" if self.number is None else self.number
        return f"{text}/device:{self.type}:{number}" if self.type else text


def _int(digits: str | None) -> int | None:
    return None if digits is None else int(digits)


def local(kind: str, number: int = 0) -> DeviceName:
    """The complete name of a device of this process."""
    return DeviceName("localhost", 0, 0, kind, number)


CPU = local("CPU")
