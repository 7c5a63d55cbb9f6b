import os
import subprocess
import sys

import pytest

import tensorquay as tq
from tensorquay.filesystems import MemoryFileSystem
from tensorquay.plugins import registry
from tensorquay.testing.s3 import mocked_s3_server


@pytest.mark.parametrize("_", range(2))
def test_each_test_gets_an_empty_bucket(mocked_s3, _):
    filesystem = tq.get_filesystem(mocked_s3)
    assert list(filesystem.list_dir(mocked_s3)) == []
    filesystem.open_write(f"{mocked_s3}/left-behind").close()


def test_the_server_displaces_real_settings_and_puts_them_back(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "production")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    before = dict(os.environ)
    theirs = MemoryFileSystem()
    tq.register_filesystem("s3", theirs, replace=True)
    try:
        with mocked_s3_server() as uri:
            assert "AWS_PROFILE" not in os.environ
            assert tq.get_filesystem(uri).is_directory(uri)
        assert tq.get_filesystem(uri) is theirs
    finally:
        registry.unregister("s3")
    assert dict(os.environ) == before


def test_the_server_needs_no_pytest_and_starts_nothing_on_import():
    program = (
        "import sys, tensorquay.testing.s3;"
        "print(sorted({'pytest', 'moto', 'botocore'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
