"""A cast for `transform` that warns, by the tensor's name, when a value does not fit."""

from __future__ import annotations

import functools
import math
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorquay.formats.dtypes import Array, DType, is_floating
from tensorquay.runtime import promotion
from tensorquay.runtime.dispatch import bind
from tensorquay.runtime.primitives.elementwise import has_infinity, same_place, saturation_limit
from tensorquay.runtime.primitives.record import Attribute, Primitive, Spec
from tensorquay.runtime.tensors import Tensor
from tensorquay.text import quote


def narrow(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """``tensor.astype(dtype)``, which warns once if values of `name` are too large for `dtype`.

    The check fuses with the cast, so it sees each block in the cache and reads nothing twice.
    """
    if is_floating(tensor.dtype) and is_floating(dtype) and _bound(dtype) < _bound(tensor.dtype):
        tensor = bind(_CHECK_RANGE, [tensor], {"of": _Range(dtype, name)})
    return tensor.astype(dtype)


@functools.cache
def _bound(dtype: DType) -> float:
    """The least magnitude that does not round to a finite value of `dtype`."""
    import ml_dtypes  # slow to import

    finfo: Any = ml_dtypes.finfo
    largest, digits = float(finfo(dtype).max), finfo(dtype).nmant
    return largest + math.ldexp(1, math.frexp(largest)[1] - digits - 2)


@dataclass(frozen=True)
class _Range:
    """Only the dtype is compared, so that tied tensors still share one node, and stay tied."""

    dtype: DType
    name: str = field(compare=False)
    warned: threading.Lock = field(default_factory=threading.Lock, compare=False)

    def __str__(self) -> str:
        return self.dtype.name


def _check_range(x: Array, of: _Range) -> Array:
    if of.warned.locked() or not x.size:
        return x
    # NumPy's extremes are many times slower in 16 bits than in 32.
    wide, bound = x.astype(promotion.accumulator(x.dtype), copy=False), _bound(of.dtype)
    if -bound < wide.min() and wide.max() < bound:
        return x
    lost = np.abs(wide) >= bound
    if has_infinity(of.dtype):
        lost &= np.isfinite(wide)
    if lost.any() and of.warned.acquire(blocking=False):
        limit = saturation_limit(of.dtype)
        warnings.warn(
            f"{quote(of.name)} has values out of the range of {of.dtype}, such as "
            f"{wide[lost][0]:g}; they become {'infinite' if limit is None else f'±{limit:g}'}",
            RuntimeWarning,
            stacklevel=1,
        )
    return x


# It has a side effect, so it is kept out of the table that devices and optimizers are promised.
_CHECK_RANGE = Primitive(
    "check_range",
    1,
    lambda x, of: Spec(x.shape, x.dtype),
    _check_range,
    {"of": Attribute("object")},
    window=same_place,
    elementwise=True,
)
