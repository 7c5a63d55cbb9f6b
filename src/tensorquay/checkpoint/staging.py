"""Loading tensors whose final memory cannot be read into directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorquay.formats.description import StoredTensor
from tensorquay.formats.dtypes import Array
from tensorquay.formats.planner import Planner, Read, allocate
from tensorquay.frameworks import Adapter

_STAGING_SIZE = 256 << 20  # host memory held at once for arrays that end up somewhere else


class Staged(NamedTuple):
    """A tensor that passes through a host array on its way to a device or to its target."""

    tensor: StoredTensor
    adapter: Adapter
    device: Any
    target: Any


def read_staged(staged: Sequence[Staged], planner: Planner) -> dict[str, Any]:
    """The loaded value of each tensor, by name."""
    values = {}
    start = 0
    while start < len(staged):
        arrays: list[Array] = []
        size = 0
        while start + len(arrays) < len(staged) and size < _STAGING_SIZE:
            arrays.append(allocate(staged[start + len(arrays)].tensor))
            size += arrays[-1].nbytes
        batch = list(zip(staged[start : start + len(arrays)], arrays, strict=True))
        planner.read(Read(item.tensor, array) for item, array in batch)
        for (tensor, adapter, device, target), array in batch:
            if target is None:
                values[tensor.name] = adapter.wrap(array, device, tensor.framework)
            else:
                values[tensor.name] = adapter.assign(target, array)
        start += len(arrays)
        del batch, array
    return values
