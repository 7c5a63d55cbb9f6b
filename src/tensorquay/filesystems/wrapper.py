"""The base of filesystems that add one concern to another filesystem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorquay.filesystems.contract import OPERATIONS, FileSystem


class FileSystemWrapper(FileSystem):
    """Passes every operation to `inner`, so that the backend's own overrides stay in use.

    Override `_forward` to see them all. An override of one sees only direct calls: `inner` derives
    its `copy_file`, say, from its own `open_write`. That trap is why this class is not public.
    """

    def __init__(self, inner: FileSystem) -> None:
        self.inner = inner
        self.capabilities = inner.capabilities

    def _forward(self, operation: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.inner, operation)(*args, **kwargs)


def _forwarder(operation: str) -> Callable[..., Any]:
    def forward(self: FileSystemWrapper, *args: Any, **kwargs: Any) -> Any:
        return self._forward(operation, *args, **kwargs)

    forward.__name__ = operation
    forward.__doc__ = getattr(FileSystem, operation).__doc__
    return forward


for _operation in OPERATIONS:
    setattr(FileSystemWrapper, _operation, _forwarder(_operation))
