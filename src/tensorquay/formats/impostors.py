"""Saying what a file is, when it is not a checkpoint that we read."""

from __future__ import annotations

import re

from tensorquay import errors
from tensorquay.text import quote


def diagnose(uri: str, head: bytes, size: int) -> errors.Error:
    """The error for a file of `size` bytes that starts with `head`, and that no format claims."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not size:
        cause = "is empty, as after a download or a copy that did not start"
    elif text.startswith((b"version https://git-lfs", b"version https://hawser")):
        cause = "is a Git LFS pointer, not the tensors; fetch them with 'git lfs pull'"
    elif text.startswith(b"<") and re.search(rb"<(!doctype html|html|head|body)\b", text):
        title = re.search(rb"<title>([^<]*)", head, re.IGNORECASE)
        about = f" titled {quote(title[1].decode(errors='replace').strip(), 80)}" if title else ""
        cause = f"is an HTML page{about}, such as a failed download saves; download it again"
    elif text.startswith((b"<?xml", b"<error")):
        cause = "is an XML page, such as a failed download saves; download it again"
    elif not head.strip(b"\0"):
        cause = "starts with nothing but zeros, as after a download that did not finish"
    elif size <= 8:
        cause = f"is truncated, or is not a tensor file: it holds only {head!r}"
    else:
        cause = f"is damaged, or is not a tensor file: it starts with {head[:24]!r}"
    return errors.DataLossError(f"{uri} {cause}")
