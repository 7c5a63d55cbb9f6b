"""Contenders are treated alike, and a cold cache is cold."""

import mmap
import os
import sys
from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest

from benchmarks import measuring


def turns(contenders, rounds=5):
    """Each setting is an iterator of the seconds that its calls take."""
    calls = Counter()

    def measure(setting):
        calls[setting] += 1
        return next(setting)

    return measuring.take_turns(contenders, measure, rounds), calls


def test_a_slow_first_call_does_not_count():
    times, _ = turns({"a": iter([9, 0.1, 0.5, 0.3, 0.2, 0.4])})
    assert times == {"a": 0.3}


def test_only_the_best_setting_goes_on_even_if_it_paid_for_the_imports():
    best, slow = iter([9] + [0.1] * 6), iter([0.2])
    times, calls = turns({"peer": [best, slow]})
    assert times == {"peer": 0.1}
    assert calls == {best: 7, slow: 1}


def test_a_close_second_can_still_win():
    lucky, steady = iter([0.1] + [0.3] * 5), iter([0.11] * 6)
    assert turns({"peer": [lucky, steady]})[0] == {"peer": 0.11}


@pytest.mark.parametrize(("rounds", "expected"), [(5, 3), (7, 7)])
def test_long_jobs_get_three_rounds_unless_more_were_asked_for(rounds, expected, monkeypatch):
    monkeypatch.setattr(measuring, "time", SimpleNamespace(monotonic=count(step=4).__next__))
    _, calls = turns({"a": iter([4] * 10)}, rounds)
    assert calls.total() == 1 + expected


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_eviction_empties_the_cache_or_says_that_it_could_not(tmp_path, monkeypatch):
    path = tmp_path / "file"
    with path.open("wb", buffering=0) as file:
        file.write(bytes(4 * mmap.PAGESIZE))
        os.fsync(file.fileno())
    monkeypatch.setattr(os, "sync", lambda: None)  # it would wait for every other test's files
    monkeypatch.setattr(measuring, "_EVICTIONS", 2)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert not any(mapped[:])
        with pytest.raises(RuntimeError, match="4 pages .* stay in the page cache"):
            measuring.evict(tmp_path)
    try:
        measuring.evict(tmp_path)
    except RuntimeError:
        pytest.skip("the temporary directory is in memory")
    assert measuring.cached_pages(path) == 0
