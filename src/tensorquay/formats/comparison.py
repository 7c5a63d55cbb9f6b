"""Comparing the tensors of two checkpoints, a window at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tensorquay.formats.description import StoredTensor
from tensorquay.formats.dtypes import Array, DType, Shape, is_floating
from tensorquay.formats.planner import Planner, Read, Region, allocate
from tensorquay.progress import Advance, no_progress

_WINDOW_SIZE = 32 << 20  # of each side at once: enough to keep several remote requests in flight
_STEP = 1 << 17  # elements: the arithmetic takes several float64 copies of so many
_EXACT = 2**53  # a float64 holds every integer below this


class Tolerance(NamedTuple):
    """Numbers agree if they are within ``absolute + relative * abs(second)`` of each other."""

    absolute: float = 0.0
    relative: float = 0.0


@dataclass
class Difference:
    """How the elements of two tensors of one shape differ."""

    count: int = 0
    """Elements that are further apart than the tolerance. Two NaNs agree."""
    non_finite: int = 0
    """Those of them where either side is NaN or infinite."""
    largest: int | float | None = None
    """The largest gap between finite numbers. None if the tensors do not hold numbers."""


def compare(
    pairs: Sequence[tuple[StoredTensor, StoredTensor]],
    tolerance: Tolerance = Tolerance(),  # noqa: B008 (it is immutable)
    advance: Advance = no_progress,
) -> list[Difference]:
    """The difference of each pair, whose shapes are equal. Checksums are verified on the way."""
    results = [
        Difference(largest=0 if _is_number(a.dtype) and _is_number(b.dtype) else None)
        for a, b in pairs
    ]
    planner = Planner(advance=advance)
    batch: list[tuple[Difference, Read, Read]] = []
    held = 0

    def settle() -> None:
        planner.read(read for _, *reads in batch for read in reads)
        for result, first, second in batch:
            a, b = first.out.reshape(-1), second.out.reshape(-1)
            for start in range(0, len(a), _STEP):
                _add(result, a[start : start + _STEP], b[start : start + _STEP], tolerance)
        batch.clear()

    for result, (a, b) in zip(results, pairs, strict=True):
        itemsize = max(a.dtype.itemsize, b.dtype.itemsize)
        for region in _windows(a.shape, _axis_order(a, b), max(_WINDOW_SIZE // itemsize, 1)):
            size = itemsize * math.prod(a.shape if region is None else map(len, region))
            if held + size > _WINDOW_SIZE:
                settle()
                held = 0
            held += size
            batch.append(
                (result, Read(a, allocate(a, region), region), Read(b, allocate(b, region), region))
            )
    settle()
    planner.finish(thorough=True)
    return results


def _axis_order(a: StoredTensor, b: StoredTensor) -> list[int]:
    """The axes, slowest first, as they are stored. Against that order every window reads it all.

    If the two disagree, a compressed one has its way, since it costs the most to read again.
    """
    axes = list(range(len(a.shape)))
    if a.nbytes + b.nbytes <= _WINDOW_SIZE:
        return axes
    piece = max((a.pieces[0], b.pieces[0]), key=lambda piece: piece.extent.source.sequential)
    strides = piece.strides
    return sorted(axes, key=strides.__getitem__, reverse=True) if strides else axes


def _windows(whole: Shape, order: Sequence[int], limit: int) -> Iterator[Region | None]:
    """Regions of at most `limit` elements, consecutive if the axes are taken in `order`."""
    if math.prod(whole) <= limit:
        yield None
        return
    shape = [whole[axis] for axis in order]
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    rows = limit // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            run = range(shape[axis])[start : start + rows]
            region = (*(range(at, at + 1) for at in outer), run, *map(range, shape[axis + 1 :]))
            yield tuple(region[order.index(axis)] for axis in range(len(whole)))


def _is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint", "bool"))


def _is_number(dtype: DType) -> bool:
    return _is_integer(dtype) or is_floating(dtype) or dtype.kind == "c"


def _add(result: Difference, a: Array, b: Array, tolerance: Tolerance) -> None:
    if a.dtype == b.dtype and not a.dtype.hasobject and a.tobytes() == b.tobytes():
        return
    if result.largest is None:
        result.count += _count_unequal(a, b)
        return
    with np.errstate(all="ignore"):
        if _is_integer(a.dtype) and _is_integer(b.dtype):
            gaps = _integer_gaps(a, b)
        else:
            wide = np.result_type(np.float64, *(v.dtype for v in (a, b) if v.dtype.isbuiltin == 1))
            x, y = a.astype(wide), b.astype(wide)
            finite = np.isfinite(x) & np.isfinite(y)
            unequal = int(np.count_nonzero(~(finite | (x == y) | (np.isnan(x) & np.isnan(y)))))
            result.count += unequal
            result.non_finite += unequal
            if not finite.all():
                a, b, x, y = a[finite], b[finite], x[finite], y[finite]
            gaps = _restore_integers(np.abs(x - y), a, b)
        if not len(gaps):
            return
        allowed: Array | float | int = tolerance.absolute
        if tolerance.relative:
            allowed = allowed + tolerance.relative * np.abs(
                b if b.dtype.kind == "c" else b.astype(float)
            )
        elif gaps.dtype.kind == "u":  # as a float it would round the gaps
            allowed = min(int(tolerance.absolute), 2**64 - 1)
        result.count += int(np.count_nonzero(gaps > allowed))
    largest = gaps.max()
    result.largest = max(result.largest, float(largest) if gaps.dtype.kind == "f" else int(largest))


def _integer_gaps(a: Array, b: Array) -> Array:
    """Exact, even where a gap needs all 64 bits, or 65."""
    a, b = (v if v.dtype == np.uint64 else v.astype(np.int64) for v in (a, b))
    if a.dtype != b.dtype:
        if min(a.min(), b.min()) < 0:
            return np.asarray(np.abs(a.astype(object) - b.astype(object)))
        a, b = a.view(np.uint64), b.view(np.uint64)
    return np.asarray(np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64))


def _restore_integers(gaps: Array, a: Array, b: Array) -> Array:
    """Corrects `gaps` where a large integer was rounded on its way to being a float."""
    for whole, other in ((a, b), (b, a)):
        if _is_integer(whole.dtype) and whole.dtype.itemsize == 8:
            for at in np.flatnonzero(np.abs(whole.astype(float)) >= _EXACT):
                value = complex(other[at])
                gaps[at] = math.hypot(int(whole[at]) - Fraction(value.real), value.imag)
    return gaps


def _count_unequal(a: Array, b: Array) -> int:
    """For text, dates and records, which are equal or not."""
    if a.dtype == b.dtype and a.dtype.kind in "mM":  # NaT does not equal itself
        a, b = a.view(np.int64), b.view(np.int64)
    if a.dtype == b.dtype and a.dtype.names:  # field by field, since padding holds anything
        unequal = np.zeros(len(a), bool)
        for name in a.dtype.names:
            x, y = a[name], b[name]
            unequal |= ((x != y) & ((x == x) | (y == y))).reshape(len(a), -1).any(axis=1)
        return int(np.count_nonzero(unequal))
    try:
        return int(np.count_nonzero(np.not_equal(a.astype(object), b.astype(object))))
    except (TypeError, ValueError):
        return len(a)
