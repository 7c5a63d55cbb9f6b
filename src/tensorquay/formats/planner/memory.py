"""New memory for loaded tensors. Faulting it in is a large part of what a local load costs."""

from __future__ import annotations

import contextlib
import mmap
import weakref

import numpy as np

from tensorquay import errors
from tensorquay.formats.description import StoredTensor
from tensorquay.formats.dtypes import Array
from tensorquay.formats.planner.regions import Region
from tensorquay.text import format_size, quote

HUGE_PAGE = 2 << 20
_MAX_MAPPINGS = 4096  # each takes up to three of the 65,530 areas that Linux allows a process

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def allocate(tensor: StoredTensor, region: Region | None = None) -> Array:
    """Uninitialised memory for a region of `tensor`, which pins no other memory."""
    try:
        return np.empty(tensor.shape if region is None else tuple(map(len, region)), tensor.dtype)
    except MemoryError:
        raise errors.ResourceExhaustedError(
            f"there is no memory for tensor {quote(tensor.name)} ({format_size(tensor.nbytes)}); "
            "read it in slices with open_tensors"
        ) from None


def allocate_to_keep(tensor: StoredTensor) -> Array:
    """As `allocate`, in huge pages if it is large. Scratch is better off in reused heap memory."""
    size = tensor.nbytes
    if (
        size >= HUGE_PAGE
        and not tensor.dtype.hasobject
        and (memory := huge_pages(size)) is not None
    ):
        return np.ndarray(tensor.shape, tensor.dtype, memory)
    return allocate(tensor)


def huge_pages(size: int) -> Array | None:
    """`size` bytes that start on a huge page, or None if that cannot be had.

    NumPy asks for huge pages too, but without aligning, so a page's worth of each array misses out.
    """
    if hasattr(mmap, "MADV_HUGEPAGE") and len(_mappings) < _MAX_MAPPINGS:
        with contextlib.suppress(OSError, OverflowError):
            mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            skip = -np.frombuffer(mapping, np.uint8).ctypes.data % HUGE_PAGE  # never touched
            mapping.madvise(mmap.MADV_HUGEPAGE, skip, size - size % HUGE_PAGE)
            _mappings.add(mapping)
            return np.frombuffer(mapping, np.uint8, size, skip)
    return None
