"""Tensors that can be listed and verified, but not loaded."""

from __future__ import annotations

import functools

from tensorquay import errors
from tensorquay.formats.description import Piece
from tensorquay.formats.dtypes import Array


def refused(piece: Piece, why: str) -> Piece:
    """`piece`, which raises `UnimplementedError` if its elements are asked for."""
    return piece._replace(decode=functools.partial(_refuse, why))


def _refuse(why: str, data: Array) -> Array:
    raise errors.UnimplementedError(
        f"{why}; leave it out with keys=, or with --exclude on the command line"
    )
