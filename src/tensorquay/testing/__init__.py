"""For testing plugins, and programs that use tensorquay."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorquay.lazy import lazy_exports

if TYPE_CHECKING:
    from tensorquay.testing.conformance import CHECKS, Check, CheckResult, check_filesystem
    from tensorquay.testing.crashes import CrashableFileSystem
    from tensorquay.testing.faults import Call, FaultyFileSystem
    from tensorquay.testing.s3 import mocked_s3_server

__all__ = [
    "CHECKS",
    "Call",
    "Check",
    "CheckResult",
    "CrashableFileSystem",
    "FaultyFileSystem",
    "check_filesystem",
    "mocked_s3_server",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        CHECKS="conformance",
        Call="faults",
        Check="conformance",
        CheckResult="conformance",
        CrashableFileSystem="crashes",
        FaultyFileSystem="faults",
        check_filesystem="conformance",
        mocked_s3_server="s3",
    )
