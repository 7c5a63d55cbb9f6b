"""The functions and the file class of ``tf.io.gfile``, at any URI and without TensorFlow.

Errors are those of `tensorquay.errors`, which have the names of ``tf.errors``.
"""

from tensorquay.files.gfile.file import GFile
from tensorquay.files.gfile.operations import (
    copy,
    exists,
    get_registered_schemes,
    glob,
    isdir,
    join,
    listdir,
    makedirs,
    mkdir,
    remove,
    rename,
    rmtree,
    stat,
    walk,
)

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]
