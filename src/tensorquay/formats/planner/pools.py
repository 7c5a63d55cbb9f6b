"""Small tensors that lie side by side in a file, read as one run into memory that they share.

One at a time, page faults and bookkeeping would cost several times as much as their data.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tensorquay.formats.description import Extent, Source, StoredTensor
from tensorquay.formats.dtypes import Array
from tensorquay.formats.planner.memory import HUGE_PAGE, huge_pages

POOL_SIZE = HUGE_PAGE  # the most that keeping one small tensor can pin
_SMALL = 64 << 10  # for larger tensors the saving is slight
_FEWEST = 32  # likewise for shorter runs


class Run(NamedTuple):
    """Tensors, each the whole of its extent, that follow one another with no gap."""

    tensors: list[StoredTensor]
    extents: list[Extent]

    @property
    def length(self) -> int:
        return self.extents[-1].offset + self.extents[-1].length - self.extents[0].offset

    def arrays(self, pool: memoryview) -> list[Array]:
        """Each tensor, as a view of the run's bytes."""
        base = self.extents[0].offset
        memory = np.frombuffer(pool, np.uint8)
        return [
            np.ndarray(tensor.shape, tensor.dtype, memory, extent.offset - base)
            for tensor, extent in zip(self.tensors, self.extents, strict=True)
        ]


def find_runs(tensors: Sequence[StoredTensor]) -> tuple[list[Run], list[StoredTensor]]:
    """The runs that are worth a pool, and the other tensors."""
    small: dict[Source, list[tuple[int, StoredTensor, Extent]]] = {}
    others: list[StoredTensor] = []
    for tensor in tensors:
        if len(tensor.pieces) == 1:
            extent, _, _, skip, strides, dtype, decode = tensor.pieces[0]
            source, offset, length, crc, chunk_size, _ = extent
            if (
                0 < length <= _SMALL
                and length == tensor.nbytes
                and (strides is None and dtype is None and decode is None)
                and not (skip or source.sequential or (crc and chunk_size < length))
            ):
                small.setdefault(source, []).append((offset, tensor, extent))
                continue
        others.append(tensor)
    runs: list[Run] = []
    for candidates in small.values():
        start = end = -1
        for offset, tensor, extent in sorted(candidates, key=itemgetter(0)):
            aligned = not (offset - start) % tensor.dtype.itemsize
            if offset != end or end + extent.length - start > POOL_SIZE or not aligned:
                runs.append(run := Run([], []))
                start = offset
            run.tensors.append(tensor)
            run.extents.append(extent)
            end = offset + extent.length
    others += [tensor for run in runs if len(run.tensors) < _FEWEST for tensor in run.tensors]
    return [run for run in runs if len(run.tensors) >= _FEWEST], others


def new_pool(length: int) -> memoryview:
    """Memory for a run. A nearly full pool is a huge page, if the system has them."""
    memory = huge_pages(POOL_SIZE) if length >= POOL_SIZE - _SMALL else None
    return (np.empty(length, np.uint8) if memory is None else memory[:length]).data
