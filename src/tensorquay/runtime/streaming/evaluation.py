"""The value of one stored or deferred tensor, where nobody has set a budget."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import numpy as np

from tensorquay.formats.dtypes import Array
from tensorquay.formats.planner import Planner
from tensorquay.runtime import regions
from tensorquay.runtime.graph import Node, in_order
from tensorquay.runtime.streaming import planning, windows
from tensorquay.runtime.streaming.pipeline import Pipeline, assemble
from tensorquay.runtime.timeline import Timeline, span

_BUDGET = 128 << 20  # enough windows in flight to keep an object store busy
_NAME = "tensor"
_SELECTIONS = frozenset({"read", "slice", "reshape", "transpose"})


def evaluate(node: Node, timeline: Timeline | None) -> Array:
    """The value of `node`, as a new C-ordered array."""
    if all(each.op in _SELECTIONS for each in in_order([node])):
        return _select(node, timeline)
    plan = _plan(node)
    with contextlib.closing(Pipeline(plan, timeline, thorough=False)) as pipeline:
        return assemble(plan.units[_NAME], pipeline.blocks(_NAME))


def stream(node: Node, timeline: Timeline | None) -> Iterator[Array]:
    """The value of `node`, as consecutive blocks."""
    with contextlib.closing(Pipeline(_plan(node), timeline, thorough=False)) as pipeline:
        yield from pipeline.blocks(_NAME)


def _select(node: Node, timeline: Timeline | None) -> Array:
    """A part of a stored tensor, read straight into the array that is returned."""
    steps = windows.expand(node, regions.whole(node.shape), ())
    if reads := windows.reads_of(steps):
        planner = Planner(any(step.node.attrs["store"].verify for step in steps if step.reads))
        with span(timeline, f"read {reads[0].tensor.name}", "io"):
            planner.read(reads)
            planner.finish()
    array = windows.run(steps, reads, {})
    pins_more = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    return array.copy() if pins_more else np.asarray(array, order="C")


def _plan(node: Node) -> planning.Plan:
    try:
        return planning.plan({_NAME: node}, _BUDGET)
    except planning.DoesNotFitError:
        return planning.plan({_NAME: node}, sys.maxsize)
