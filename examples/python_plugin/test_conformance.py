"""All that a plugin's own tests need, to cover the contract."""

import pytest
from tensorquay_sqlite import SqliteFileSystem

from tensorquay.testing import CHECKS


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_conformance(check, tmp_path):
    check("sqlite://", filesystem=SqliteFileSystem(tmp_path / "files.sqlite"))
