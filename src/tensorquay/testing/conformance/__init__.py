"""The conformance suite: the storage contract as checks that any filesystem can be put through."""

from tensorquay.testing.conformance.suite import CHECKS, Check, CheckResult, check_filesystem

__all__ = ["CHECKS", "Check", "CheckResult", "check_filesystem"]
