"""Building native plugins for tests."""

import shutil
import subprocess
from pathlib import Path

from tensorquay.plugins import native

COMPILER = shutil.which("cc")
EXAMPLE = Path(__file__).parents[1] / "examples/c_plugin/disk.c"


def build_library(source, target, *flags):
    """Compiles a C file, or C text, to the shared library `target`, with warnings as errors."""
    text = source if isinstance(source, str) else None
    command = [
        *(COMPILER, "-std=c11", "-shared", "-fPIC", f"-I{native.include_dir()}", "-o", target),
        *("-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"),
        *(("-x", "c", "-", "-x", "none") if text is not None else (source,)),
        *flags,
    ]
    subprocess.run(command, input=text, text=True, check=True)
    return target
