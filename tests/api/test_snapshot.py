"""A program written against a release keeps working in every later one."""

from harness import api


def test_nothing_that_was_promised_has_gone_or_changed():
    """Only an option with a default may be added to a line. Record that as a new name is."""
    assert sorted(set(api.recorded(lightning=False)) - set(api.describe())) == []


def test_nothing_has_become_public_by_accident():
    """If it is meant to be promised for good, run ``python -m harness.api``."""
    assert sorted(set(api.describe()) - set(api.recorded(lightning=False))) == []
