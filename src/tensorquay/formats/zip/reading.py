"""Finding the data of an archive's members, in few requests."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from tensorquay import errors
from tensorquay.checksums import CRC32
from tensorquay.formats.description import Extent, Source
from tensorquay.formats.zip import records
from tensorquay.formats.zip.directory import Member, read_members
from tensorquay.formats.zip.inflating import InflatedFile
from tensorquay.formats.zip.records import LOCAL
from tensorquay.text import quote
from tensorquay.threads import parallel_map

_Result = TypeVar("_Result")

_HEAD_SIZE = 1 << 10  # of a member's data, fetched with its header: a .npy header fits
_SMALL_SIZE = 16 << 10  # a deflated member up to this is kept whole, to save a second request
_MAX_GAP = 64 << 10  # between headers that share a request; more would read the data twice over
_BATCH_SIZE = 2 << 20  # the most that one request for headers holds
_MAX_EXTRAS = 0xFFFF
_FETCH_SIZE = 4 << 20  # of deflated data, for each member that is being read


class Opened(NamedTuple):
    """A member whose data has been found."""

    member: Member
    extent: Extent
    head: bytes
    """What is at hand of the extent's first bytes."""

    def peek(self, length: int) -> bytes:
        """Up to `length` of the member's first bytes, unverified."""
        source, offset, size, *_ = self.extent
        length = min(length, size)
        if isinstance(source.file, InflatedFile):
            return source.file.peek(length)
        return self.head[:length] if length <= len(self.head) else source.file.read(offset, length)


class Archive:
    """An open zip file. Making one reads its directory."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.uri = source.file.uri
        self.members = read_members(source.file)

    def open(self, members: Iterable[Member], use: Callable[[Opened], _Result]) -> list[_Result]:
        """Reads the local headers of `members`, and gives each to `use`, in the archive's order."""
        batches: list[list[Member]] = []
        gap = min(self.source.capabilities.max_gap, _MAX_GAP)
        for member in sorted(members, key=lambda member: member.offset):
            if (
                batches
                and member.offset - _head_end(batches[-1][-1]) <= gap
                and _head_end(member) - batches[-1][0].offset <= _BATCH_SIZE
            ):
                batches[-1].append(member)
            else:
                batches.append([member])

        def fetch(batch: list[Member]) -> list[_Result]:
            base = batch[0].offset
            data = self.source.file.read(base, _head_end(batch[-1]) - base)
            return [use(self._open(m, data[m.offset - base : _head_end(m) - base])) for m in batch]

        capabilities = self.source.capabilities
        workers = capabilities.concurrency if capabilities.remote else 1
        return [result for results in parallel_map(fetch, batches, workers) for result in results]

    def read(self, member: Member) -> bytes:
        """All of a member, unverified."""
        return self.open([member], lambda opened: opened.peek(member.size))[0]

    def stored_extent(self, member: Member, start: int) -> Extent:
        """The extent of a member that is not compressed, and whose data is at `start`."""
        return _extent(self.source, start, member)

    def _open(self, member: Member, data: bytes) -> Opened:
        if member.flags & records.ENCRYPTED or member.method not in _METHODS:
            how = "encrypted" if member.flags & records.ENCRYPTED else "not stored or deflated"
            raise errors.UnimplementedError(
                f"cannot read {self.uri}: its member {quote(member.name)} is {how}"
            )
        mark, *_, name_size, extras = LOCAL.unpack_from(data)
        skip = LOCAL.size + name_size + extras
        name = data[LOCAL.size : LOCAL.size + name_size]
        if (
            mark != records.LOCAL_MARK
            or name_size != member.name_size
            or extras > member.slack
            or (name.isascii() and name.decode() != member.name)
        ):
            raise errors.DataLossError(
                f"{self.uri} is damaged: the header of its member {quote(member.name)} "
                "does not match its directory"
            )
        start, head = member.offset + skip, data[skip : skip + member.stored_size]
        if member.method == records.STORED:
            return Opened(member, self.stored_extent(member, start), head)
        file, capabilities = self.source.file, self.source.capabilities
        fetch_size = min(capabilities.request_size, _FETCH_SIZE)
        inflated = InflatedFile(file, member, start, fetch_size, head)
        return Opened(member, _extent(Source(inflated, capabilities, True), 0, member), b"")


_METHODS = (records.STORED, records.DEFLATED)


def _extent(source: Source, start: int, member: Member) -> Extent:
    return Extent(source, start, member.size, CRC32, member.size, (member.crc,))


def _head_end(member: Member) -> int:
    """The end of what is fetched to open `member`."""
    small = member.method != records.STORED and member.stored_size <= _SMALL_SIZE
    data = member.stored_size if small else min(member.stored_size, _HEAD_SIZE)
    return member.offset + LOCAL.size + member.name_size + min(member.slack, _MAX_EXTRAS) + data
