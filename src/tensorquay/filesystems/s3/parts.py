"""How an object is cut into parts."""

from __future__ import annotations

MIN_PART_SIZE = 5 << 20
MAX_PART_SIZE = 5 << 30
MAX_PARTS = 10_000
MAX_OBJECT_SIZE = MAX_PARTS * MAX_PART_SIZE

DEFAULT_PART_SIZE = 8 << 20  # small, since a stream's parts in flight are copies
_BULK_PART_SIZE = 16 << 20  # halves botocore's cost, some milliseconds a request under the GIL

# Some stores want equal parts, so a known size gets them. Half of the part numbers are kept for
# a stream that outruns its estimate or has none: doubling takes even 5 MiB parts past 4 TiB.
_EQUAL_PARTS = MAX_PARTS // 2
_PARTS_PER_DOUBLING = 500


def even_part_size(total: int | None, lanes: int) -> int:
    """The size that fills whole rounds of `lanes` parts, so that none is sent alone at the end."""
    rounds = max(round((total or 0) / (lanes * _BULK_PART_SIZE)), 1)
    return max(-(-(total or 0) // (rounds * lanes)), DEFAULT_PART_SIZE)


def part_size(number: int, preferred: int, total: int | None) -> int:
    """The size of part `number`, counted from 1, of an object expected to have `total` bytes."""
    size = max(preferred, -(-(total or 0) // _EQUAL_PARTS))
    doublings = max(0, -(-(number - _EQUAL_PARTS) // _PARTS_PER_DOUBLING))
    return min(size << doublings, MAX_PART_SIZE)
