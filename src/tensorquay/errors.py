"""The sixteen status codes as exceptions.

Each class is named as in ``tf.errors`` and is also the built-in exception that Python programs
already catch: `NotFoundError` is a `FileNotFoundError`. A message gives the operation, the URI,
the cause and, where one is known, the cure.
"""

from __future__ import annotations

import enum
import errno
from typing import Any, ClassVar

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "Code",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "from_code",
    "from_os_error",
]


class Code(enum.IntEnum):
    """Status codes, numbered as in gRPC and in the plugin ABI."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(Exception):
    """The base of every error that tensorquay raises.

    Takes a message, or TensorFlow's ``(node_def, op, message)``.
    """

    code: ClassVar[Code] = Code.UNKNOWN
    _errno: ClassVar[int | None] = None

    undeleted_files: tuple[str, ...] = ()
    """After a failed recursive or batch delete, the files that remain."""
    undeleted_dirs: tuple[str, ...] = ()
    """After a failed recursive delete, the directories that remain."""

    def __init__(self, *args: object, message: str | None = None, **origin: object) -> None:
        if unknown := origin.keys() - {"node_def", "op"}:
            raise TypeError(f"unexpected arguments: {', '.join(sorted(unknown))}")
        if message is None:
            message = str(args[2] if len(args) > 2 else args[-1]) if args else ""
        super().__init__(message)
        self.message = message
        error: Exception = self
        if isinstance(error, OSError):
            error.errno, error.strerror = self._errno, message

    @property
    def error_code(self) -> Code:
        """`code`, under TensorFlow's name for it."""
        return self.code

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), self.__dict__


OpError = Error


class CancelledError(Error, RuntimeError):
    """The operation was called off before it finished."""

    code = Code.CANCELLED


class UnknownError(Error, OSError):
    """A failure that fits no other code."""

    code = Code.UNKNOWN


class InvalidArgumentError(Error, ValueError):
    """The request is wrong whatever state the storage is in."""

    code = Code.INVALID_ARGUMENT


class DeadlineExceededError(Error, TimeoutError):
    """Time ran out. A write may still have taken effect."""

    code = Code.DEADLINE_EXCEEDED
    _errno = errno.ETIMEDOUT


class NotFoundError(Error, FileNotFoundError):
    """The file, directory or checkpoint does not exist."""

    code = Code.NOT_FOUND
    _errno = errno.ENOENT


class AlreadyExistsError(Error, FileExistsError):
    """Something that had to be new exists."""

    code = Code.ALREADY_EXISTS
    _errno = errno.EEXIST


class PermissionDeniedError(Error, PermissionError):
    """The caller is known and is not allowed to do this."""

    code = Code.PERMISSION_DENIED
    _errno = errno.EACCES


class ResourceExhaustedError(Error, OSError):
    """Disk space, memory, a quota or a stated limit ran out."""

    code = Code.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error, OSError):
    """The storage is not in the state that the operation needs."""

    code = Code.FAILED_PRECONDITION


class AbortedError(Error, OSError):
    """Another writer got in the way. Starting the whole operation again can succeed."""

    code = Code.ABORTED


class OutOfRangeError(Error, EOFError):
    """A read or dequeue went past the end."""

    code = Code.OUT_OF_RANGE


class UnimplementedError(Error, NotImplementedError):
    """This backend, format or installation lacks the feature."""

    code = Code.UNIMPLEMENTED


class InternalError(Error, RuntimeError):
    """An invariant broke, in tensorquay or in a plugin."""

    code = Code.INTERNAL


class UnavailableError(Error, ConnectionError):
    """The service did not answer, even after retries. A write may still have taken effect."""

    code = Code.UNAVAILABLE


class DataLossError(Error, OSError):
    """Stored data is truncated, altered or not what it claims to be."""

    code = Code.DATA_LOSS
    _errno = errno.EIO


class UnauthenticatedError(Error, PermissionError):
    """Credentials are missing, wrong or expired."""

    code = Code.UNAUTHENTICATED
    _errno = errno.EACCES


_BY_CODE: dict[int, type[Error]] = {kind.code: kind for kind in Error.__subclasses__()}


# Refinements: the same codes, paired with the narrower built-in that Python raises in that case.


class IsDirectoryError(FailedPreconditionError, IsADirectoryError):
    """A file operation met a directory."""

    _errno = errno.EISDIR


class NotDirectoryError(FailedPreconditionError, NotADirectoryError):
    """A directory operation met a file."""

    _errno = errno.ENOTDIR


class ClosedError(FailedPreconditionError, ValueError):
    """The object was used after it was closed."""


class InvalidTypeError(InvalidArgumentError, TypeError):
    """A value has a type that the operation cannot take."""


class MissingTensorError(NotFoundError, KeyError):
    """A checkpoint has no tensor of that name."""


class WriteConflictError(AbortedError):
    """A store gave up on a write that raced another. Writing it all again may succeed."""


def from_code(code: int, message: str) -> Error:
    """The error for a numeric status. A number outside the sixteen gives `UnknownError`."""
    return _BY_CODE.get(code, UnknownError)(message)


_BY_ERRNO: dict[int | None, type[Error]] = {
    number: kind
    for kind, numbers in {
        NotFoundError: [errno.ENOENT],
        AlreadyExistsError: [errno.EEXIST],
        PermissionDeniedError: [errno.EACCES, errno.EPERM, errno.EROFS],
        IsDirectoryError: [errno.EISDIR],
        NotDirectoryError: [errno.ENOTDIR],
        FailedPreconditionError: [errno.ENOTEMPTY, errno.ELOOP, errno.EBUSY, errno.EPIPE],
        InvalidArgumentError: [errno.EINVAL, errno.ENAMETOOLONG],
        ResourceExhaustedError: [
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
            errno.EMFILE,
            errno.ENFILE,
            errno.ENOMEM,
        ],
        UnimplementedError: [errno.ENOSYS, errno.ENOTSUP],
        DeadlineExceededError: [errno.ETIMEDOUT],
        AbortedError: [errno.ESTALE],
    }.items()
    for number in numbers
}

# Libraries often raise the built-in classes with no errno.
_BY_BUILTIN: dict[type[OSError], type[Error]] = {
    FileNotFoundError: NotFoundError,
    FileExistsError: AlreadyExistsError,
    PermissionError: PermissionDeniedError,
    IsADirectoryError: IsDirectoryError,
    NotADirectoryError: NotDirectoryError,
    TimeoutError: DeadlineExceededError,
    ConnectionError: UnavailableError,
}


def from_os_error(cause: OSError, operation: str, uri: str) -> Error:
    """The error for `cause`, worded as "cannot `operation` `uri`: ...", with its errno kept."""
    if isinstance(cause, Error):
        return cause
    kind = _BY_ERRNO.get(cause.errno) or next(
        (ours for builtin, ours in _BY_BUILTIN.items() if isinstance(cause, builtin)), UnknownError
    )
    error = kind(f"cannot {operation} {uri}: {cause.strerror or str(cause) or repr(cause)}")
    if isinstance(error, OSError) and cause.errno is not None:
        error.errno = cause.errno
    return error
