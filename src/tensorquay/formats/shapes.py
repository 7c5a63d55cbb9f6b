"""Shapes that a file declares."""

from __future__ import annotations

import math
from typing import Any

from tensorquay.formats.dtypes import MAX_RANK, DType, Shape
from tensorquay.text import quote


def checked_shape(shape: Any, dtype: DType) -> Shape:
    """`shape`, if an array can have it. Raises `ValueError` with the cause otherwise."""
    if not isinstance(shape, tuple | list) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("its shape is not a list of lengths")
    if len(shape) > MAX_RANK:
        raise ValueError(f"its rank is {len(shape)}, and the limit is {MAX_RANK}")
    if max(shape, default=0) >= 2**63:
        raise ValueError("its shape has an impossible length")
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"its shape {quote(shape)} is impossible")
    return tuple(shape)
