"""What `register` refuses before TensorFlow is involved. The rest is under tests/real."""

import importlib.util
import sys

import pytest

from tensorquay import errors
from tensorquay.integrations.tensorflow import register


@pytest.mark.parametrize("scheme", ["x", "my-store", "my_store", "git+ssh", "s3://", ""])
def test_a_scheme_that_tensorflow_would_take_for_a_local_path_is_refused(scheme):
    with pytest.raises(errors.InvalidArgumentError, match="letters, digits or dots"):
        register("s3", scheme)


@pytest.mark.parametrize("arguments", [(), (["s3"],)])
def test_schemes_are_named_one_by_one(arguments):
    with pytest.raises(TypeError, match="name the schemes"):
        register(*arguments)


def test_a_scheme_that_nothing_serves_is_refused():
    with pytest.raises(errors.UnimplementedError, match="nowhere://: no filesystem serves it"):
        register("nowhere")


def test_a_missing_tensorflow_is_named(monkeypatch):
    if importlib.util.find_spec("tensorquay.integrations.tensorflow._bridge") is None:
        pytest.skip("the C libraries are not built")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(errors.UnimplementedError, match=r"install tensorquay\[tensorflow\]"):
        register("s3")
