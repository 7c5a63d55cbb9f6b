"""Which blocks are in memory, and which are on their way. Fetching is `BlockReader`'s job."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from tensorquay import errors
from tensorquay.metrics import CACHE_HITS, CACHE_MISSES

_PRUNE_INTERVAL = 1.0  # seconds; stale blocks are never served, so this only bounds idle memory
_MIN_CHARGE = 1 << 10  # about what the bookkeeping of a tiny file's block takes


@dataclass(eq=False)
class CachedFile:
    """One version of one file. It lives as long as a block or a reader refers to it."""

    signature: Hashable
    resident: dict[int, _Block] = field(default_factory=dict)
    """The blocks in memory, oldest first."""
    pending: dict[int, Claim] = field(default_factory=dict)


@dataclass(eq=False)
class Claim:
    """Adjacent blocks that one thread has undertaken to fetch with one request."""

    file: CachedFile
    first: int
    count: int = 0
    blocks: Sequence[memoryview] | None = None
    """Set before `done`, unless the fetch failed. Those past the end of the file are empty."""
    done: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False, slots=True)
class _Block:
    data: memoryview
    arrived: float
    used: int = 0


_Place = tuple[CachedFile, int, int]
"""The file and index of a block, and its length."""


class _Blocks(LRUCache[_Block, _Place]):
    """Each block and where it belongs, in the order of eviction."""

    def popitem(self) -> tuple[_Block, _Place]:
        block, place = super().popitem()
        del place[0].resident[place[1]]
        return block, place


class BlockCache:
    """Blocks of many files under one byte budget; the least recently used go first.

    A `capacity` or a `block_size` of 0 turns it off. With a `max_staleness`, in seconds, a file is
    dropped whole once one of its blocks is older. Any thread may call any method, and a forked
    child starts with an empty cache.
    """

    def __init__(
        self,
        capacity: int,
        block_size: int,
        *,
        max_staleness: float = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.max_staleness = max_staleness
        self.enabled = 0 < block_size <= capacity
        self.closed = False
        self._clock = clock
        self._files: weakref.WeakValueDictionary[Hashable, CachedFile] = (
            weakref.WeakValueDictionary()
        )
        self._in_use: weakref.WeakSet[CachedFile] = weakref.WeakSet()
        self._forgotten: deque[Hashable] = deque()
        self._start_afresh()
        _instances.add(self)

    def _start_afresh(self) -> None:
        floor = min(_MIN_CHARGE, self.block_size)
        self._lock = threading.Lock()
        self._blocks = _Blocks(self.capacity, lambda place: max(place[2], floor))
        # A hit takes no lock. It is noted here, and reaches the LRU before that next evicts.
        self._used: set[_Block] = set()
        self._ticks = itertools.count()
        self._admitted = 0
        self._streams: dict[Hashable, int] = {}
        self._pruner: threading.Thread | None = None
        self._closing = threading.Event()
        for file in self._in_use:
            file.resident.clear()
            file.pending.clear()

    @property
    def used_bytes(self) -> int:
        return int(self._blocks.currsize)

    def file(self, key: Hashable | None, signature: Hashable) -> CachedFile:
        """The entry for `key`, dropping one with another signature. None gives a private entry."""
        with self._lock:
            self._drop_forgotten()
            file = self._files.get(key)
            if file is None or file.signature != signature:
                if file is not None:
                    self._drop(file)
                file = CachedFile(signature)
                self._in_use.add(file)
                if key is not None:
                    self._files[key] = file
            return file

    def holds(self, key: Hashable) -> bool:
        """Whether any block of `key` is in memory."""
        with self._lock:
            self._drop_forgotten()
            file = self._files.get(key)
            return bool(file and file.resident)

    def forget(self, key: Hashable) -> None:
        """Drops a file. It never blocks, so a finalizer may call it."""
        self._forgotten.append(key)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_forgotten()
            finally:
                self._lock.release()

    def clear(self) -> None:
        """Drops every block, those being fetched too."""
        with self._lock:
            for file in list(self._in_use):
                self._drop(file)

    def prune(self) -> None:
        """Drops the files that have a stale block."""
        with self._lock:
            for file in list(self._in_use):
                self._drop_if_stale(file)

    def close(self) -> None:
        """Empties the cache for good, and stops the pruning thread."""
        self.closed, self.enabled = True, False
        self.clear()
        self._closing.set()
        if self._pruner:
            self._pruner.join()

    def hit(self, file: CachedFile, index: int) -> memoryview | None:
        """A block, if it is in memory."""
        if self.max_staleness:
            with self._lock:
                self._drop_if_stale(file)
        block = file.resident.get(index)
        if block is None:
            return None
        block.used = next(self._ticks)
        self._used.add(block)
        CACHE_HITS.add()
        return block.data

    def gather(
        self, file: CachedFile, indices: range, longest: int, *, ahead: bool = False
    ) -> tuple[list[memoryview | Claim], list[Claim]]:
        """Each block or the claim on it, and the new claims, which the caller must `settle`.

        A claim is at most `longest` blocks. Blocks wanted `ahead` of time do not count as hits.
        """
        found: list[memoryview | Claim] = []
        claims: list[Claim] = []
        with self._lock:
            self._drop_if_stale(file)
            for index in indices:
                if block := file.resident.get(index):
                    block.used = next(self._ticks)
                    self._used.add(block)
                    found.append(block.data)
                    continue
                if index not in file.pending:
                    last = claims[-1] if claims else None
                    if not last or last.first + last.count != index or last.count >= longest:
                        claims.append(Claim(file, index))
                    claims[-1].count += 1
                    file.pending[index] = claims[-1]
                found.append(file.pending[index])
        missed = sum(claim.count for claim in claims)
        if missed:
            CACHE_MISSES.add(missed)
        if not ahead:
            CACHE_HITS.add(len(found) - missed)
        return found, claims

    def settle(self, claim: Claim, blocks: Sequence[memoryview] | None) -> None:
        """Ends a claim with its blocks, or with None if the fetch failed, and wakes who waits."""
        file = claim.file
        try:
            with self._lock:
                indices = range(claim.first, claim.first + claim.count)
                # A block that was dropped during its fetch is no longer pending, and stays out.
                wanted = [index for index in indices if file.pending.get(index) is claim]
                for index in wanted:
                    del file.pending[index]
                if blocks is None:
                    return
                self._check_end(claim, blocks)
                claim.blocks = blocks
                self._apply_uses()
                for index in wanted:
                    self._admit(file, index, blocks[index - claim.first])
        finally:
            claim.done.set()

    def readahead_allowance(self, stream: Hashable, reading: int) -> int:
        """The bytes that `stream` may fetch beyond a read of `reading` bytes.

        Blocks that are fetched early must not push each other out before their turn comes, so
        the streams that are active share a quarter of the budget.
        """
        with self._lock:
            self._streams[stream] = self._admitted
            for other, seen in self._streams.copy().items():
                if self._admitted - seen > self.capacity:
                    self.end_stream(other)
            return (self.capacity - reading) // (4 * max(len(self._streams), 1))

    def end_stream(self, stream: Hashable) -> None:
        """Gives up a share of the readahead. It never blocks, so a finalizer may call it."""
        self._streams.pop(stream, None)

    def _check_end(self, claim: Claim, blocks: Sequence[memoryview]) -> None:
        for index, block in enumerate(blocks, claim.first):
            if len(block) < self.block_size:
                if index < max(claim.file.resident, default=0):
                    self._drop(claim.file)
                    raise errors.FailedPreconditionError(
                        f"block {index} is short although a later one is cached: the file changed"
                    )
                return

    def _apply_uses(self) -> None:
        used = [self._used.pop() for _ in range(len(self._used))]
        for block in sorted(used, key=lambda block: block.used):
            self._blocks.get(block)

    def _admit(self, file: CachedFile, index: int, data: memoryview) -> None:
        if not self.enabled or not len(data):
            return
        block = _Block(data, self._clock())
        self._blocks[block] = file, index, len(data)
        file.resident[index] = block
        self._admitted += len(data)
        if self.max_staleness and self._pruner is None:
            pruner = threading.Thread(
                target=_prune_until,
                args=(weakref.ref(self), self._closing),
                name="tensorquay-prune",
                daemon=True,
            )
            pruner.start()
            self._pruner = pruner

    def _drop(self, file: CachedFile) -> None:
        for block in file.resident.values():
            del self._blocks[block]
            self._used.discard(block)
        file.resident.clear()
        file.pending.clear()

    def _drop_if_stale(self, file: CachedFile) -> None:
        if self.max_staleness and file.resident:
            oldest = next(iter(file.resident.values()))
            if self._clock() - oldest.arrived > self.max_staleness:
                self._drop(file)

    def _drop_forgotten(self) -> None:
        while self._forgotten:
            if file := self._files.pop(self._forgotten.popleft(), None):
                self._drop(file)


def _prune_until(reference: weakref.ref[BlockCache], closing: threading.Event) -> None:
    while not closing.wait(_PRUNE_INTERVAL) and (cache := reference()):
        cache.prune()
        del cache


_instances: weakref.WeakSet[BlockCache] = weakref.WeakSet()


def _start_all_afresh() -> None:
    for cache in _instances:
        cache._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_all_afresh)
