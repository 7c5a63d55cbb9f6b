"""Functions for `transform`: casting and averaging whole checkpoints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorquay import errors
from tensorquay.checkpoint.narrowing import narrow
from tensorquay.checkpoint.opening import OpenCheckpoint
from tensorquay.formats.dtypes import DType, is_floating
from tensorquay.text import listing, quote, summary

Tensors = Mapping[str, Any]


def cast(tensors: Tensors, dtype: DType | None) -> dict[str, Any]:
    """`tensors`, with the floating ones as `dtype`. Counters and masks stay as they are."""
    return {
        name: narrow(name, x, dtype) if dtype is not None and is_floating(x.dtype) else x
        for name, x in tensors.items()
    }


def working_dtype(*tensors: Any) -> DType:
    """What to compute in, so that a result is rounded to a narrow type only once."""
    if any(tensor.dtype.kind == "c" for tensor in tensors):
        return np.result_type(np.complex64, *(tensor.dtype for tensor in tensors))
    return np.dtype(np.float64 if any(t.dtype == np.float64 for t in tensors) else np.float32)


def average(
    checkpoints: Sequence[OpenCheckpoint], weights: Sequence[float], dtype: DType | None
) -> Tensors:
    """The weighted mean of `checkpoints`, as `dtype` or else the first one's dtypes.

    Tensors that are not floating or complex have no mean, and come from the first.
    """
    for other in checkpoints[1:]:
        _require_alike(checkpoints[0], other)
    total = sum(weights)

    def mean(name: str) -> Any:
        parts = [each[name] for each in checkpoints]
        if not has_mean(parts[0]):
            return parts[0]
        working = working_dtype(*parts)
        first, *rest = (
            part.astype(working) * (weight / total)
            for part, weight in zip(parts, weights, strict=True)
            if weight  # not even a NaN counts in a checkpoint that has no weight
        )
        own = parts[0].dtype
        return narrow(name, sum(rest, first), own if dtype is None or own.kind == "c" else dtype)

    return {name: mean(name) for name in checkpoints[0]}


def has_mean(tensor: Any) -> bool:
    return is_floating(tensor.dtype) or tensor.dtype.kind == "c"


def _require_alike(first: OpenCheckpoint, other: OpenCheckpoint) -> None:
    def kind(tensor: Any) -> tuple[object, ...]:
        return tensor.shape, is_floating(tensor.dtype), has_mean(tensor)

    different = [
        f"{quote(name)} is {a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)}"
        for name in first
        if name in other and kind(a := first[name]) != kind(b := other[name])
    ]
    problems = {
        "only in the first": listing([name for name in first if name not in other]),
        "only in the second": listing([name for name in other if name not in first]),
        "different": summary(different, 10),
    }
    if details := ". ".join(f"{what.capitalize()}: {s}" for what, s in problems.items() if s):
        raise errors.InvalidArgumentError(f"{first.uri} and {other.uri} do not match. {details}")
