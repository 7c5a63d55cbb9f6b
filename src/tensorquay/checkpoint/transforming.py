"""`transform`: a function of checkpoints, streamed from storage to storage."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from tensorquay import errors
from tensorquay.checkpoint.collective import dividing
from tensorquay.checkpoint.opening import OpenCheckpoint, open_tensors
from tensorquay.checkpoint.saving import shard_limit
from tensorquay.filesystems import uris
from tensorquay.formats.contents import Contents, OutgoingTensor, SaveOptions
from tensorquay.formats.description import Catalog
from tensorquay.formats.dtypes import Array
from tensorquay.formats.structure import Leaf, Structure
from tensorquay.formats.writing import write_checkpoint
from tensorquay.frameworks import adapter_for
from tensorquay.frameworks.ranks import DEFAULT_TIMEOUT, Ranks
from tensorquay.plugins.registry import get_filesystem
from tensorquay.progress import progress_bar
from tensorquay.runtime.context import Context
from tensorquay.runtime.dispatch import node_of
from tensorquay.runtime.graph import Node
from tensorquay.runtime.options import current as current_options
from tensorquay.runtime.options import run_options
from tensorquay.runtime.recording import Trace, tracing
from tensorquay.runtime.streaming import explanation, planning
from tensorquay.runtime.streaming.pipeline import Pipeline
from tensorquay.runtime.tensors import Tensor
from tensorquay.runtime.timeline import Timeline, span
from tensorquay.text import format_size, parse_size, quote

Function = Callable[..., Mapping[str, Any]]
Inputs = uris.UriLike | Iterable[uris.UriLike]


def transform(
    fn: Function,
    inputs: Inputs,
    output: uris.UriLike,
    *,
    memory: int | str = "1GiB",
    progress: bool = False,
    format: str | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = True,
    durable: bool = True,
    max_shard_size: int | str | None = None,
    compress: bool = False,
    flat: bool = False,
    verify: bool = True,
    trace: uris.UriLike | None = None,
    collective: bool | Ranks = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> None:
    """Writes ``fn(*inputs)`` to `output`, a window at a time. A failure leaves what was there.

    Args:
        fn: Takes a mapping of stored tensors for each input, and returns a mapping of names to
            tensors or arrays. It is called once, before any data is read.
        inputs: Checkpoints of any format. The output keeps the first one's metadata, and its
            nesting, ties and frameworks where the names still match.
        output: As for `save`. It may be one of the inputs.
        memory: The budget for tensor data. A plan that cannot keep to it is refused.
        metadata: Text to store in place of the first input's.
        flat: Store a flat dict, without the first input's nesting and plain values, which only
            safetensors can hold.
        verify: Check what is read against its checksums.
        trace: Where to save a Chrome trace of the reads, the computation and the writes.
        collective: Divide the work among the ranks of torch.distributed or jax.distributed, which
            must all make this call. `output` is then a directory, and `memory` is each rank's.
        timeout: Seconds for which a rank waits for the others to arrive, or to finish.

    The other options are those of `save`.
    """
    output = uris.as_uri(output)
    budget = _Budget.split(memory, output)
    options = SaveOptions(
        overwrite=overwrite,
        durable=durable,
        max_shard_size=shard_limit(max_shard_size),
        compress=compress,
        memory=budget.writer,
    )
    meeting = dividing.convene(collective, output, timeout)
    with (
        meeting or contextlib.nullcontext(),
        run_options(trace=trace),
        _opened(inputs, verify) as opened,
    ):
        timeline = current_options().timeline
        with span(timeline, "trace, optimize and plan", "plan"):
            results = trace_results(fn, opened, budget.total)
            sizes = results.sizes
            names = (
                dividing.portion(sizes, meeting.rank, meeting.size) if meeting else results.names
            )
            nodes = {name: results.nodes[name] for name in names if name in results.nodes}
            plan = planning.plan(nodes, budget.engine)
        with contextlib.closing(Pipeline(plan, timeline)) as pipeline:
            contents = _contents(results, opened, pipeline, timeline)
            if metadata is not None:
                contents = replace(contents, metadata=metadata)
            if flat:
                contents = replace(contents, structure=None)
            label, total = f"Writing {uris.basename(output)}", sum(sizes[name] for name in names)
            with progress_bar(label, total, show=progress) as advance:
                options = replace(options, advance=advance)
                if meeting:
                    dividing.write_portion(meeting, output, contents, names, options, format)
                else:
                    write_checkpoint(output, contents, options, format)


@dataclass(frozen=True)
class Explanation:
    """What a transform would do. `str` gives the plan and the figures."""

    plan: str
    tensors: int
    bytes_read: int
    """Tensor data, with what is read only to complete a checksum or to save a request."""
    requests: int
    """Reads of tensor data. Headers and the output's requests are not counted."""
    bytes_written: int
    peak_memory: int
    """An estimate of the tensor data in memory at once."""
    budget: int

    def __str__(self) -> str:
        return "\n".join(
            [
                *self.plan.splitlines(),
                f"read:        {format_size(self.bytes_read)} in {self.requests} requests",
                f"write:       {format_size(self.bytes_written)} in {self.tensors} tensors",
                f"peak memory: {format_size(self.peak_memory)} of {format_size(self.budget)}",
            ]
        )


def explain(
    fn: Function,
    inputs: Inputs,
    output: uris.UriLike,
    *,
    memory: int | str = "1GiB",
    verify: bool = True,
) -> Explanation:
    """Plans a `transform`, or refuses it in the same way, reading headers only."""
    budget = _Budget.split(memory, uris.as_uri(output))
    with _opened(inputs, verify) as opened:
        results = trace_results(fn, opened, budget.total)
        plan = planning.plan(results.nodes, budget.engine)
        order = sorted(results.nodes, key=lambda name: -results.nodes[name].dtype.itemsize)
        costs = explanation.costs(plan, order)
        return Explanation(
            "\n".join(explanation.describe(plan)),
            len(results.names),
            costs.bytes_read,
            costs.requests,
            results.nbytes,
            costs.peak_memory + min(budget.writer, results.nbytes, budget.held_by_writer(plan)),
            budget.total,
        )


class _Budget(NamedTuple):
    total: int
    writer: int
    remote: bool

    @classmethod
    def split(cls, memory: int | str, output: str) -> _Budget:
        total = parse_size(memory, "memory")
        if not total:
            raise errors.InvalidArgumentError("memory must be more than 0")
        remote = get_filesystem(output).capabilities.remote
        # A remote writer holds its parts until they are sent; a local one, only the last window.
        return cls(total, total // 2 if remote else total // 4, remote)

    @property
    def engine(self) -> int:
        return self.total - self.writer

    def held_by_writer(self, plan: planning.Plan) -> int:
        return self.writer if self.remote else 2 * plan.window


class Results(NamedTuple):
    """What a function returned, once optimized."""

    names: list[str]
    nodes: Mapping[str, Node]
    """The results that are still to be computed."""
    arrays: Mapping[str, OutgoingTensor]
    """Those that the function gave as arrays."""

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each result, in order."""
        nodes, arrays = self.nodes, self.arrays
        return {
            name: nodes[name].nbytes if name in nodes else arrays[name].nbytes
            for name in self.names
        }

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


@contextlib.contextmanager
def _opened(inputs: Inputs, verify: bool) -> Iterator[list[OpenCheckpoint]]:
    listed = [inputs] if isinstance(inputs, str | bytes | os.PathLike) else inputs
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(open_tensors(uri, verify=verify)) for uri in listed]


def trace_results(fn: Function, opened: list[OpenCheckpoint], budget: int) -> Results:
    """Calls `fn` under a trace, and optimizes what it returns."""
    nodes, arrays = {}, {}
    with tracing(Trace(budget)) as trace:
        returned = fn(*opened)
        if not isinstance(returned, Mapping):
            raise errors.InvalidTypeError(
                f"the function must return a mapping of names to tensors, not {quote(returned, 80)}"
            )
        for name, value in returned.items():
            if not isinstance(name, str):
                raise errors.InvalidTypeError(f"a result's name must be a string, not {name!r}")
            if isinstance(value, Tensor):
                nodes[name] = node_of(value)
            else:
                arrays[name] = _outgoing(name, value)
    graph = Context.current()._optimize(trace.graph((), nodes))
    return Results(list(returned), graph.fetches, arrays)


def _outgoing(name: str, value: Any) -> OutgoingTensor:
    if isinstance(value, np.generic | int | float | complex):
        value = np.asarray(value)
    if (adapter := adapter_for(value)) is None:
        raise errors.InvalidTypeError(
            f"the result {quote(name)} is a {type(value).__name__}, not a tensor or an array; "
            "a transform takes and returns flat mappings of stored names"
        )
    return adapter.outgoing(name, value)


def _contents(
    results: Results, opened: list[OpenCheckpoint], pipeline: Pipeline, timeline: Timeline | None
) -> Contents:
    def timed(name: str) -> Iterator[Array]:
        for block in pipeline.blocks(name):
            with span(timeline, f"write {name}", "io", bytes=block.nbytes):
                yield block

    first = opened[0] if opened else None
    blocks = timed if timeline else pipeline.blocks
    tensors = []
    for name in results.names:
        if (node := results.nodes.get(name)) is None:
            tensor = results.arrays[name]
        else:
            tensor = OutgoingTensor(name, node.dtype, node.shape, functools.partial(blocks, name))
        if first and name in first and tensor.framework == "numpy":
            source = first.store.describe(name)
            unchanged = source.shape == tensor.shape and source.dtype == tensor.dtype
            # What follows a dot, such as a kind of JAX key, describes those very bytes.
            kind = source.framework if unchanged else source.framework.partition(".")[0]
            tensor = tensor._replace(framework=kind)
        tensors.append(tensor)
    if first is None:
        return Contents(tensors, announce=pipeline.announce)
    catalog = first.store.catalog
    ties = _kept_ties(catalog, results)
    pipeline.excuse(ties)
    structure = _kept_structure(catalog.structure, results.names)
    return Contents(tensors, catalog.metadata, structure, ties, pipeline.announce)


def _kept_ties(catalog: Catalog, results: Results) -> dict[str, str]:
    """The ties of names that were tied, and whose results are still one tensor."""
    ties = {}
    if catalog.ties:
        earliest: dict[tuple[str, Node], str] = {}
        for name, node in results.nodes.items():
            first = earliest.setdefault((catalog.ties.get(name, name), node), name)
            if first != name:
                ties[name] = first
    return ties


def _kept_structure(structure: Structure | None, names: list[str]) -> Structure | None:
    """`structure` without the tensors that were dropped, and with new ones at its top.

    It is None, for a flat dict, if no name matches or the new ones have no place.
    """
    if structure is None:
        return None
    leaves = structure.leaves()
    if leaves.keys() == set(names):
        return structure
    if not (kept := {name: Leaf(name) for name in names if name in leaves}):
        return None
    tree = structure.fill(kept)
    for name in names:
        if name not in kept:
            if not isinstance(tree, dict) or name in tree:
                return None
            tree[name] = Leaf(name)
    return Structure(tree)
