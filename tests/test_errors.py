import errno
import os
import pickle

import pytest

from tensorquay import errors


@pytest.mark.parametrize("code", list(errors.Code)[1:])
def test_each_code_has_a_class_named_for_it_that_pickles(code):
    error = errors.from_code(code, "why")
    error.undeleted_files = ("a",)
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy).__name__ == code.name.title().replace("_", "") + "Error" in errors.__all__
    assert (copy.code, copy.error_code, str(copy)) == (code, code, "why")
    assert copy.undeleted_files == ("a",)


def test_an_unknown_code_is_an_unknown_error():
    assert type(errors.from_code(99, "")) is errors.UnknownError


def test_tensorflows_arguments_are_accepted_and_others_are_not():
    assert errors.NotFoundError(None, None, "gone").message == "gone"
    assert str(errors.NotFoundError(node_def=None, op=None, message="gone")) == "gone"
    with pytest.raises(TypeError, match="mesage"):
        errors.NotFoundError(mesage="gone")


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (errno.ENOENT, "NOT_FOUND"),
        (errno.EEXIST, "ALREADY_EXISTS"),
        (errno.EPERM, "PERMISSION_DENIED"),
        (errno.EISDIR, "FAILED_PRECONDITION"),
        (errno.ENOTDIR, "FAILED_PRECONDITION"),
        (errno.ENOSPC, "RESOURCE_EXHAUSTED"),
        (errno.ECONNRESET, "UNAVAILABLE"),
        (errno.ETIMEDOUT, "DEADLINE_EXCEEDED"),
        (errno.EIO, "UNKNOWN"),
    ],
)
def test_an_os_error_keeps_its_number_and_gains_the_operation(number, code):
    cause = OSError(number, os.strerror(number))
    error = errors.from_os_error(cause, "read", "s3://b/k")
    assert (error.code.name, error.errno) == (code, number)
    assert str(error) == f"cannot read s3://b/k: {os.strerror(number)}"
    assert isinstance(error, ConnectionError if code == "UNAVAILABLE" else type(cause))


def test_a_built_in_error_without_a_number_goes_by_its_class():
    error = errors.from_os_error(FileNotFoundError("k"), "read", "u")
    assert (type(error), error.errno) == (errors.NotFoundError, errno.ENOENT)
    assert errors.from_os_error(error, "write", "v") is error


def test_a_missing_tensor_is_a_key_error_that_reads_as_a_sentence():
    error = errors.MissingTensorError("no tensor 'w'")
    assert isinstance(error, KeyError) and str(error) == "no tensor 'w'"
