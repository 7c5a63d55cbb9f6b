"""Whatever an fsspec backend raises, as one of our errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tensorquay import errors

_BY_STATUS: dict[int, type[errors.Error]] = {
    400: errors.InvalidArgumentError,
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    408: errors.UnavailableError,
    410: errors.NotFoundError,
    412: errors.AbortedError,
    429: errors.UnavailableError,
    **dict.fromkeys((500, 502, 503, 504), errors.UnavailableError),
}

# By name, because the libraries that define them are optional.
_NETWORK_FAILURES = {"ClientConnectionError", "ClientPayloadError", "ConnectionError"}


@contextlib.contextmanager
def reporting(operation: str, uri: str) -> Iterator[None]:
    """Turns any exception in the block into a `tensorquay.errors` class."""
    try:
        yield
    except errors.Error:
        raise
    except Exception as cause:
        raise _translate(cause, operation, uri) from cause


def _translate(cause: BaseException, operation: str, uri: str) -> errors.Error:
    # Some backends raise FileNotFoundError from a refused connection or a server's failure.
    hidden = cause.__cause__
    if isinstance(cause, FileNotFoundError) and hidden and _transport_failure(hidden):
        cause = hidden
    kind = _transport_failure(cause)
    if kind is None and isinstance(cause, FileNotFoundError):  # its text is often just the path
        return errors.NotFoundError(f"cannot {operation} {uri}: no such file or directory")
    if kind is None and isinstance(cause, OSError):
        return errors.from_os_error(cause, operation, uri)
    if isinstance(cause, NotImplementedError):
        return errors.UnimplementedError(
            f"cannot {operation} {uri}: its fsspec backend does not support that"
        )
    return (kind or errors.UnknownError)(
        f"cannot {operation} {uri}: {type(cause).__name__}: {cause}"
    )


def _transport_failure(cause: BaseException) -> type[errors.Error] | None:
    status = getattr(cause, "status", None)
    if status is None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(status, int) and status >= 400:
        return _BY_STATUS.get(status, errors.UnknownError)
    if isinstance(cause, TimeoutError):
        return errors.DeadlineExceededError
    if _NETWORK_FAILURES & {kind.__name__ for kind in type(cause).__mro__}:
        return errors.UnavailableError
    return None
