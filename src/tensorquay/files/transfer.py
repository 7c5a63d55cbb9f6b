"""Copying and moving files and directories, within a filesystem or between two."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorquay import errors
from tensorquay.files import disk, trees
from tensorquay.files.streaming import PIECE, pieces_of
from tensorquay.files.views import cached_filesystem
from tensorquay.filesystems import FileStat, FileSystem, WriteOptions, uris
from tensorquay.plugins.registry import get_filesystem
from tensorquay.progress import Advance, no_progress
from tensorquay.threads import parallel_map

# Every other file would meet these too, each after its own retries.
_FATAL = (
    errors.UnavailableError,
    errors.DeadlineExceededError,
    errors.UnauthenticatedError,
    errors.ResourceExhaustedError,
)


@dataclass
class _Job:
    """One source and its target."""

    source: str
    target: str
    stat: FileStat
    """The source, as it was when the job was added."""
    replaced: FileStat | None
    renames: bool
    tree: trees.Tree | None = None
    failures: list[errors.Error] = field(default_factory=list)

    @property
    def files(self) -> dict[str, FileStat]:
        """What there is to copy, by relative name."""
        if self.renames:
            return {}
        return self.tree.files if self.tree else {"": self.stat}

    @contextlib.contextmanager
    def carrying_on(self) -> Iterator[None]:
        try:
            yield
        except _FATAL:
            raise
        except errors.Error as error:
            self.failures.append(error)


class Transfer:
    """Copies, or moves, that run together: `add` each, then `run`.

    Every target file appears whole. A directory's copy merges into an existing directory, while
    its move needs a name that is free or an empty directory. A move deletes nothing until all of
    its source is durable at the target, and nothing that has changed since it was copied.
    """

    def __init__(
        self, *, move: bool = False, overwrite: bool = True, workers: int | None = None
    ) -> None:
        self._move = move
        self._verb = "move" if move else "copy"
        self._overwrite = overwrite
        self._workers = workers
        self._jobs: dict[tuple[int, str], _Job] = {}

    @property
    def size(self) -> int:
        """The bytes that `run` has to copy."""
        return sum(stat.size for job in self._jobs.values() for stat in job.files.values())

    def add(self, source: str, target: str, *, recursive: bool = True) -> None:
        """Plans that `target` becomes what `source` is, or raises. It changes nothing."""
        origin, destination = get_filesystem(source), get_filesystem(target)
        shared = origin is destination
        renames = self._move and shared
        stat = FileStat() if renames and disk.is_link(source) else origin.stat(source)
        refusal = f"cannot {self._verb} {source} to {target}"
        if stat.is_directory and not recursive:
            raise errors.IsDirectoryError(f"{refusal}: it is a directory, which needs -r")
        name = destination.canonical(target)
        if shared and origin.canonical(source) == name:
            return
        if shared and stat.is_directory and trees.within(name, origin.canonical(source)):
            raise errors.InvalidArgumentError(f"{refusal}: the target is inside the source")
        if other := self._jobs.get((id(destination), name)):
            raise errors.InvalidArgumentError(f"{refusal}: {other.source} is going there")
        replaced = stat_if_known(destination, target)
        if replaced and replaced.is_directory and not stat.is_directory:
            raise errors.IsDirectoryError(f"{refusal}: the target is a directory")
        if replaced and stat.is_directory and not replaced.is_directory:
            raise errors.NotDirectoryError(f"{refusal}: the target is not a directory")
        if replaced and stat.is_directory and self._move and any(destination.list_dir(target)):
            raise errors.FailedPreconditionError(f"{refusal}: the target is not empty")
        if self._move and not shared and disk.is_stream(source):
            raise errors.FailedPreconditionError(
                f"{refusal}: a pipe or a device can only be copied"
            )
        tree = trees.scan(origin, source) if stat.is_directory and not renames else None
        self._jobs[id(destination), name] = _Job(source, target, stat, replaced, renames, tree)

    def run(self, advance: Advance = no_progress) -> list[errors.Error]:
        """Does all that it can, and returns the failures.

        A failure of the whole service, or a full disk, is raised at once.
        """
        jobs = list(self._jobs.values())
        workers = self._workers or max(
            (
                get_filesystem(uri).capabilities.concurrency
                for job in jobs
                for uri in (job.source, job.target)
            ),
            default=1,
        )
        files = [(job, name) for job in jobs if self._prepare(job) for name in job.files]
        # The larger the files, the fewer at once and the more ranges of each: memory stays bounded.
        tiers: dict[int, list[tuple[_Job, str]]] = {}
        for job, name in files:
            size = job.files[name].size
            at_once = workers if size <= PIECE else min(workers, 4) if size <= 8 * PIECE else 1
            tiers.setdefault(at_once, []).append((job, name))
        for at_once, tier in tiers.items():
            ranges = workers // min(at_once, len(tier))
            parallel_map(functools.partial(self._copy_item, ranges, advance), tier, at_once)
        if self._move:
            # One move may take the name that another leaves, so on disk they keep their order.
            remote = all(get_filesystem(job.source).capabilities.remote for job in jobs)
            parallel_map(self._finish_move, jobs, workers if remote else 1)
        return [failure for job in jobs for failure in job.failures]

    def _prepare(self, job: _Job) -> bool:
        """Readies the target, and returns whether the job's files can be copied."""
        with job.carrying_on():
            if job.tree is not None:
                self._create_directories(job, job.tree)
            elif job.replaced and not self._overwrite:
                raise errors.AlreadyExistsError(f"cannot {self._verb} to {job.target}: it exists")
            elif self._move and not job.renames and _is_one_file(job):
                job.renames, job.target = True, job.source  # which is no change
            return True
        return False

    def _create_directories(self, job: _Job, tree: trees.Tree) -> None:
        destination = cached_filesystem(job.target)
        real = destination.capabilities.real_directories
        if real and not job.replaced:
            destination.create_dir(job.target)
            disk.keep_private(job.source, job.target)
        for name, reason in tree.refused.items():
            source = uris.join(job.source, name)
            job.failures.append(errors.InvalidArgumentError(f"skipped {source}: {reason}"))
        if real or destination.capabilities.empty_directories:
            for name in sorted(tree.directories if real else tree.leaves()):
                with job.carrying_on():
                    target = _at(job.target, name)
                    trees.confine(destination, target, job.target)
                    if not (real and destination.is_directory(target)):
                        destination.create_dirs(target)
                        disk.keep_private(_at(job.source, name), target)

    def _copy_item(self, ranges: int, advance: Advance, item: tuple[_Job, str]) -> None:
        job, name = item
        source, target = _at(job.source, name), _at(job.target, name)
        origin, destination = get_filesystem(source), get_filesystem(target)
        capabilities = destination.capabilities
        with job.carrying_on():
            if name:
                trees.confine(destination, target, job.target)
                if disk.is_stream(source):
                    raise errors.FailedPreconditionError(f"skipped {source}: a pipe or a device")
            # A store copies without sending the bytes here, but cannot do so create-only.
            in_store = origin is destination and not capabilities.real_directories
            exclusive = capabilities.atomic_create and not self._overwrite and not in_store
            if not self._overwrite and (
                stat_if_known(destination, target) if exclusive else destination.is_file(target)
            ):
                raise errors.AlreadyExistsError(f"cannot {self._verb} to {target}: it exists")
            if in_store:
                cached_filesystem(target).copy_file(source, target)
                advance(job.files[name].size)
                return
            with pieces_of(source, ranges) as (size, pieces):
                mode = disk.mode_for_copy(source)
                options = WriteOptions(
                    exclusive=exclusive, durable=self._move, size=size, mode=mode
                )
                with cached_filesystem(target).open_write(target, options) as writer:
                    for piece in pieces:
                        writer.append(piece)
                        advance(len(piece))

    def _finish_move(self, job: _Job) -> None:
        if job.failures:
            return
        origin, backend = cached_filesystem(job.source), get_filesystem(job.source)
        with job.carrying_on():
            if job.renames:
                rename = origin.rename_dir if job.stat.is_directory else origin.rename_file
                rename(job.source, job.target)
                return
            now = trees.scan(backend, job.source) if job.tree else backend.stat(job.source)
            if now != (job.tree or job.stat):
                raise errors.AbortedError(
                    f"copied {job.source} to {job.target} but kept it: it changed meanwhile"
                )
            destination = get_filesystem(job.target)
            if job.tree and destination.capabilities.real_directories:
                for name in ("", *job.tree.directories):
                    destination.sync_dir(_at(job.target, name))
                destination.sync_dir(uris.parent(job.target))
            if job.tree and not disk.is_link(job.source.rstrip("/")):
                _delete_listed(origin, job.source, job.tree)
            else:
                origin.delete_file(job.source.rstrip("/"))


def stat_if_known(filesystem: FileSystem, uri: str) -> FileStat | None:
    """What is at `uri`. A role that may write but not list cannot tell, and gets None too."""
    try:
        return filesystem.stat(uri)
    except (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError):
        return None


def _at(top: str, name: str) -> str:
    return uris.join(top, name) if name else top


def _is_one_file(job: _Job) -> bool:
    """Whether two filesystems, such as s3:// and s3a://, lead to the same file.

    Equal sizes and times prove nothing, so it looks for a file written beside one beside the other.
    """
    name = uris.basename(job.target)
    if not job.replaced or job.replaced.size != job.stat.size or uris.basename(job.source) != name:
        return False
    destination = get_filesystem(job.target)
    probe = uris.staging_name(name)
    written = uris.join(uris.parent(job.target), probe)
    destination.open_write(written).close()
    try:
        sought = uris.join(uris.parent(job.source), probe)
        return stat_if_known(get_filesystem(sought), sought) is not None
    finally:
        destination.delete_files([written])


def _delete_listed(filesystem: FileSystem, top: str, tree: trees.Tree) -> None:
    """Deletes what was copied, and so spares whatever has arrived since."""
    names = filter(tree.owns, (*tree.files, *tree.linked))
    filesystem.delete_files([uris.join(top, name) for name in names])
    for name in sorted(filter(tree.owns, {"", *tree.directories} - tree.linked), reverse=True):
        with contextlib.suppress(errors.NotFoundError):  # an implied one goes with its last file
            filesystem.delete_dir(_at(top, name))
