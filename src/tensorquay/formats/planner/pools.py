"""Small tensors that lie side by side in a file, read as one run into memory that they share.

One at a time, page faults and bookkeeping would cost several times as much as their data.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorquay.formats.description import Extent, StoredTensor
from tensorquay.formats.dtypes import Array

POOL_SIZE = 2 << 20  # one huge page, and the most that keeping one small tensor can pin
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
    runs: list[Run] = []
    others: list[StoredTensor] = []
    source, start, end = None, 0, 0
    for tensor in tensors:
        pieces = tensor.pieces
        if len(pieces) != 1:
            others.append(tensor)
            continue
        extent, _, _, skip, strides, dtype, decode = pieces[0]
        own_source, offset, length, crc, chunk_size, _ = extent
        if (
            not (0 < length <= _SMALL and length == tensor.nbytes)
            or not (strides is dtype is decode is None)
            or (skip or own_source.sequential or (crc and chunk_size < length))
        ):
            others.append(tensor)
            continue
        if (
            own_source is not source
            or offset != end
            or end + length - start > POOL_SIZE
            or (offset - start) % tensor.dtype.itemsize
        ):
            runs.append(run := Run([], []))
            source, start = own_source, offset
        run.tensors.append(tensor)
        run.extents.append(extent)
        end = offset + length
    others += [tensor for run in runs if len(run.tensors) < _FEWEST for tensor in run.tensors]
    return [run for run in runs if len(run.tensors) >= _FEWEST], others


def new_pool(length: int) -> memoryview:
    """Memory for a run. A nearly full pool is a huge page, if the system has them."""
    if length < POOL_SIZE - _SMALL or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(length, np.uint8).data
    memory = mmap.mmap(-1, POOL_SIZE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:length]
