"""The host for filesystem plugins in C, which share TensorFlow's modular filesystem ABI."""

from __future__ import annotations

import os

__all__ = ["include_dir"]


def include_dir() -> str:
    """The directory to give a compiler, for ``#include <tensorquay/filesystem_plugin.h>``."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")
