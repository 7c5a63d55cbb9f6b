"""Sizing the process's caches."""

import pytest

import tensorquay as tq
from tensorquay.cache import process


@pytest.fixture(autouse=True)
def unconfigured(monkeypatch):
    monkeypatch.setattr(process, "_slot", {})


def test_the_environment_gives_sizes_and_code_overrides_them(monkeypatch):
    monkeypatch.setenv("TENSORQUAY_CACHE_CAPACITY", "1GiB")
    monkeypatch.setenv("TENSORQUAY_CACHE_BLOCK_SIZE", "64k")
    assert tq.cache.configure(capacity="5 MB").capacity == 1 << 30
    assert tq.cache.settings() == tq.cache.Settings(capacity=5_000_000, block_size=64 << 10)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TENSORQUAY_CACHE_CAPACITY", "lots")
    with pytest.raises(tq.errors.InvalidArgumentError, match="TENSORQUAY_CACHE_CAPACITY"):
        tq.cache.settings()


@pytest.mark.parametrize("value", [-1, float("nan"), "soon", True])
@pytest.mark.parametrize("name", ["capacity", "block_size", "max_staleness", "stat_max_age"])
def test_a_bad_setting_changes_nothing(name, value):
    before = tq.cache.settings()
    with pytest.raises(tq.errors.InvalidArgumentError, match=name):
        tq.cache.configure(**{name: value})
    assert tq.cache.settings() == before
