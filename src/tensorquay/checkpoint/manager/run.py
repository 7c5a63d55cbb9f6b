"""`CheckpointManager`: what a training loop calls."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

from tensorquay import errors
from tensorquay.checkpoint.collective.restoring import load_together, require_same_step
from tensorquay.checkpoint.collective.shares import Share, share_of
from tensorquay.checkpoint.collective.writing import write_together
from tensorquay.checkpoint.loading import load_as
from tensorquay.checkpoint.manager import collection
from tensorquay.checkpoint.manager.arguments import plain_metrics, seconds, whole_number
from tensorquay.checkpoint.manager.background import BackgroundSaves
from tensorquay.checkpoint.manager.retention import Policy, remove_step, retain
from tensorquay.checkpoint.manager.steps import StepInfo, Steps
from tensorquay.checkpoint.saving import contents_of, shard_limit
from tensorquay.filesystems import Entry, uris
from tensorquay.formats.contents import Contents, SaveOptions
from tensorquay.formats.directory.claims import Claim, Commit
from tensorquay.formats.directory.index import Index, StepRecord
from tensorquay.formats.directory.overlapping import side_by_side
from tensorquay.formats.directory.removal import remove_if_empty
from tensorquay.formats.directory.writing import write_directory
from tensorquay.formats.safetensors.writing import check
from tensorquay.frameworks.ranks import (
    DEFAULT_TIMEOUT,
    Meeting,
    Ranks,
    current_ranks,
    timeout_seconds,
)
from tensorquay.plugins.registry import get_filesystem

_ADVICE = (
    "With a process group up, every rank must make this call, with the same URI and step. "
    "To use one rank alone, open the manager with collective=False; to wait longer, raise timeout="
)


class CheckpointManager:
    """The numbered checkpoints of one training run, in a directory on any backend.

    A step is visible once it is committed, and older ones are removed only after that. Opening a
    manager touches no file. One thread at a time may save; any may query, even after `close`.
    In a job of torch.distributed or jax.distributed, every rank calls `save` with its own state.
    """

    def __init__(
        self,
        uri: uris.UriLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        max_shard_size: int | str | None = None,
        durable: bool = True,
        max_in_flight: int = 1,
        collective: bool | Ranks = True,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        """With no `keep_` option every step is kept; with any, their union and the latest step.

        Args:
            keep_last: Keep this many of the latest steps.
            keep_every: Keep the steps that are multiples of this.
            keep_best: Keep this many steps with the lowest `metric`, or with `mode="max"` highest.
            max_shard_size: Tensor bytes in each file of a step, such as "2GB".
            durable: A local step survives a power loss before any older one is removed.
            max_in_flight: Background saves at once. Each holds a copy of the state in memory.
            collective: If false, this process works alone, though a process group is up.
            timeout: Seconds for which a rank waits for the others to arrive, or to finish writing.
        """
        self.uri = _anchored(uris.as_uri(uri))
        self.restored_step: int | None = None
        """The step that `restore` last returned."""
        self._policy = Policy(keep_last, keep_every, keep_best, metric, mode)
        self._options = SaveOptions(durable=durable, max_shard_size=shard_limit(max_shard_size))
        self._background = BackgroundSaves(whole_number(max_in_flight, "max_in_flight", 1))
        self._timeout = timeout_seconds(timeout)
        self._collective = collective
        self._steps = Steps(get_filesystem(self.uri), self.uri)
        self._last_queued: int | None = None
        self._last_written: int | None = None
        self._passed_over: set[int] = set()  # damaged steps that a restore fell back from
        self._closed = False
        if ranks := current_ranks(collective):
            with contextlib.suppress(errors.UnavailableError):
                ranks.generation()  # so that all have asked long before they save

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        background: bool = False,
        metadata: Mapping[str, str] | None = None,
        rollback: bool = False,
    ) -> None:
        """Commits `state` as `step`, and then removes the steps that are no longer kept.

        Args:
            state: Whatever `tq.save` takes.
            metrics: Numbers, or scalars of any framework. A step whose `metric` is missing or NaN
                is never the best.
            background: Return once the state has been copied. A failure is raised by the next
                `save`, which then saves nothing, or by `wait` or `close`, or at exit.
            metadata: Text to store with the step.
            rollback: Make this the latest step: replace it if it exists and, once it is committed,
                remove all later ones.

        Raises:
            AlreadyExistsError: The step exists, or another writer committed it first.
            FailedPreconditionError: A later step exists.
            UnimplementedError: The run has been continued by a later release, in a later format.
        """
        if self._closed:
            raise errors.ClosedError(f"cannot save to {self.uri}: the manager is closed")
        number = whole_number(step, "step", 0)
        ranks = current_ranks(self._collective)
        meeting = self._meet(ranks, f"save step {number} of") if ranks else None
        with meeting or contextlib.nullcontext():  # so that the others hear why we are not coming
            self._background.check()
            record = StepRecord(number, time.time(), plain_metrics(metrics))
            self._warn_if_unranked(record.metrics)
            write: Callable[[Contents], None]
            if meeting:
                share = share_of(state, meeting.rank, metadata)
                # A background save must hold its snapshot alone, and not the state's own tensors.
                contents, share = share.contents, replace(share, contents=Contents(()))
                write = functools.partial(self._write_together, meeting, share, record, rollback)
            else:
                contents = contents_of(state, metadata)
                write = functools.partial(self._write, record, rollback)
            check(contents)
            if not background:
                self.wait()
                write(contents)
            else:
                # A step that follows our own last one is checked in the background, and only there.
                if not rollback and (self._last_queued is None or number <= self._last_queued):
                    self.wait()
                    self._require_newest(number)
                self._background.submit(self._steps.directory(number), contents, write)
        self._last_queued = number

    def restore(
        self, step: int | None = None, *, fallback: bool = False, **load_options: Any
    ) -> Any:
        """The state of `step`, or of the latest step once our background saves have ended.

        Args:
            fallback: If the step is damaged, warn and try the one before. `restored_step` says
                which was returned. Later saves pass over a step found damaged, or replace it.
                Every rank must make this call, since only one may meet the damage.
            load_options: As for `tq.load`.

        Raises:
            NotFoundError: There is no such step, or no step at all.
            DataLossError: The step is damaged; with `fallback`, so are all before it.
        """
        wanted = None if step is None else whole_number(step, "step", 0)
        self._background.drain()
        ranks = current_ranks(self._collective)
        current = self._steps.latest() if wanted is None else wanted
        if current is None:
            raise errors.NotFoundError(f"cannot restore {self.uri}: it has no committed step")
        while True:
            try:
                load = functools.partial(self._load, current, ranks, load_options)
                if ranks and fallback:
                    state = load_together(self._meet(ranks, "restore"), current, load)
                else:
                    state = load()
            except errors.DataLossError as damage:
                self._steps.unrestorable[current] = str(damage)
                earlier = [n for n in self._steps.committed() if n < current] if fallback else []
                if not earlier:
                    if not fallback:
                        damage.add_note("restore(fallback=True) would try the steps before it.")
                    raise
                warnings.warn(
                    f"step {current} is damaged, so falling back to step {earlier[-1]}: {damage}",
                    RuntimeWarning,
                    stacklevel=2,
                )
                self._passed_over.add(current)
                current = earlier[-1]
            except (errors.NotFoundError, errors.AbortedError):
                # Another process may have saved a step, and removed this one, since we chose it.
                latest = self._steps.latest() if wanted is None else None
                if latest is None or latest == current or self._steps.is_committed(current):
                    raise
                current = latest
            else:
                if ranks and wanted is None:
                    require_same_step(ranks, self._topic, current)
                self.restored_step = current
                return state

    def steps(self) -> list[int]:
        """The committed steps, in order, whether or not they have been damaged since."""
        steps = self._steps.committed()
        self._steps.recall(steps[-1:])  # raises if a later release has continued the run
        return steps

    def latest_step(self) -> int | None:
        """The highest committed step. None means that storage answered, and there is none."""
        return self._steps.latest()

    def best_step(self) -> int | None:
        """The step with the best `metric`, leaving out damaged ones. None if no step has it."""
        if self._policy.metric is None:
            raise errors.InvalidArgumentError("best_step needs a manager opened with metric=")
        for step in self._policy.ranking(self._steps.recall(self._steps.committed())):
            if (info := self._steps.examine([step]).get(step)) and not info.problem:
                return step
        return None

    def info(self, step: int) -> StepInfo:
        """A committed step's URI, size, time, metrics and metadata."""
        number = whole_number(step, "step", 0)
        info = self._steps.examine([number]).get(number)
        if info is None:
            raise self._no_such_step(step)
        return info

    def delete(self, step: int) -> None:
        """Removes a committed step, whatever the policy says."""
        number = whole_number(step, "step", 0)
        self._background.drain()
        if not self._steps.is_committed(number):
            raise self._no_such_step(number)
        self._remove(number, self._steps.directories())

    def collect(
        self, *, grace: float | timedelta = collection.DEFAULT_GRACE, dry_run: bool = False
    ) -> list[collection.Leftover]:
        """Removes and returns what saves that were killed over `grace` seconds ago left behind."""
        return collection.collect(
            self._steps.filesystem,
            self.uri,
            grace=seconds(grace, "grace"),
            now=time.time(),
            dry_run=dry_run,
        )

    def wait(self) -> None:
        """Blocks until every background save has ended, and raises if one failed."""
        self._background.wait()

    def close(self) -> None:
        """As `wait`; it also frees the memory of snapshots, and refuses further saves."""
        self._closed = True
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"CheckpointManager({self.uri!r})"

    def _write(self, record: StepRecord, rollback: bool, contents: Contents) -> None:
        uri, claim = self._steps.directory(record.number), self._claimed(record, rollback)
        write_directory(self._steps.filesystem, uri, contents, self._options, claim)

    def _write_together(
        self, meeting: Meeting, share: Share, record: StepRecord, rollback: bool, contents: Contents
    ) -> None:
        uri, share = self._steps.directory(record.number), replace(share, contents=contents)
        claim = self._claimed(record, rollback)
        write_together(meeting, self._steps.filesystem, uri, share, self._options, claim)
        if meeting.rank:
            self._steps.forget(record.number)
            self._passed_over.discard(record.number)

    @contextlib.contextmanager
    def _claimed(self, record: StepRecord, rollback: bool) -> Iterator[Commit]:
        """Holds a step while its shards are written and committed, and then applies retention."""
        step, steps, filesystem = record.number, self._steps, self._steps.filesystem
        options = replace(self._options, overwrite=rollback or step in self._passed_over)
        listed: dict[int, Entry] = {}

        def approve() -> None:
            # A rival's copy of this step stops the commit by itself, unless it has come and gone.
            if rollback or self._policy.removes:
                listed.update(steps.directories())
                overtaken = max(listed, default=step) > step
            else:
                overtaken = steps.any_after(step)
            if overtaken and not rollback:
                self._require_newest(step)
            if options.durable:  # a killed save may have made these and not synced them
                filesystem.sync_dir(self.uri)
                with contextlib.suppress(errors.PermissionDeniedError):
                    filesystem.sync_dir(uris.parent(self.uri))

        def commit_step(index: Index) -> None:
            index = replace(index, step=record)
            commit(index)
            steps.remember(step, index)
            self._passed_over.discard(step)
            self._last_written = step

        admit = functools.partial(self._admit, step, rollback)
        claim = Claim(filesystem, steps.directory(step), options, admit=admit, approve=approve)
        retire = functools.partial(self._retain, step, rollback, listed)
        try:
            with claim as commit:
                yield commit_step
                side_by_side(filesystem, claim.release, retire)
        except BaseException:
            if not filesystem.capabilities.real_directories:  # a plugin's may be real all the same
                with contextlib.suppress(errors.Error):
                    remove_if_empty(filesystem, steps.directory(step))
            raise

    def _admit(self, step: int, rollback: bool) -> None:
        """Refuses a save before any of its data is written."""
        if not rollback and self._last_written is not None and step > self._last_written:
            return  # only a rival can be in its way, and the commit looks for one
        if rollback:
            latest = self._steps.latest()
            self._steps.examine([n for n in self._steps.directories() if n > step or n == latest])
        elif (latest := self._require_newest(step)) is not None:
            self._steps.examine([latest])  # raises if its format is a later one

    @property
    def _topic(self) -> str:
        return self.uri.rstrip("/")

    def _meet(self, ranks: Ranks, occasion: str) -> Meeting:
        return ranks.meet(self._topic, occasion, self._timeout, _ADVICE)

    def _retain(self, saved: int, rollback: bool, listed: Mapping[int, Entry]) -> None:
        """Removes what the commit of `saved` has made unnecessary."""
        for step in sorted(listed, reverse=True) if rollback else ():
            if step > saved and self._steps.is_committed(step):
                self._remove(step, listed)
        try:
            retain(self._steps, self._policy, saved, listed)
        except errors.Error as error:  # no reason to stop training: the next save tries again
            warnings.warn(
                f"step {saved} of {self.uri} was saved, but older ones remain: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _remove(self, step: int, listed: Mapping[int, Entry]) -> None:
        entry = listed.get(step)
        if entry and (entry.is_link or not remove_step(self._steps, step)):
            raise errors.FailedPreconditionError(
                f"cannot remove {self._steps.directory(step)}: it is a link, "
                "or was not written by tensorquay; move it out of the run"
            )

    def _require_newest(self, step: int) -> int | None:
        """The step that `step` would follow."""
        latest = self._steps.latest(skipping=self._passed_over)
        if latest == step:
            raise errors.AlreadyExistsError(
                f"cannot save step {step} of {self.uri}: it exists; rollback=True replaces it"
            )
        if latest is not None and latest > step:
            raise errors.FailedPreconditionError(
                f"cannot save step {step} of {self.uri}: the run has reached step {latest}. "
                f"Resume with restore(), or pass rollback=True to remove the steps after {step}"
            )
        return latest

    def _load(self, step: int, ranks: Ranks | None, options: Mapping[str, Any]) -> Any:
        if not self._steps.is_committed(step):
            raise self._no_such_step(step)
        rank = (ranks.rank, ranks.size) if ranks else (0, 1)
        return load_as(rank, self._steps.directory(step), **options)

    def _no_such_step(self, step: int) -> errors.Error:
        return errors.NotFoundError(f"{self.uri} has no committed step {step}")

    def _warn_if_unranked(self, metrics: Mapping[str, float]) -> None:
        if self._policy.keep_best and metrics and self._policy.metric not in metrics:
            warnings.warn(
                f"{self._policy.metric!r} is not among the metrics {sorted(metrics)}, "
                "so keep_best will not keep this step",
                RuntimeWarning,
                stacklevel=3,
            )


def _anchored(uri: str) -> str:
    """A relative path made absolute, so that a run stays put if the program changes directory."""
    if uris.split(uri)[0] or uri.startswith(("/", "~")):
        return uri
    return os.path.join(os.getcwd(), uri)
