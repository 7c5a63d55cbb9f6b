"""Running the built-in passes, and optimizer plugins after them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from tensorquay import errors
from tensorquay.plugins import tables
from tensorquay.runtime.graph import Graph
from tensorquay.runtime.passes import PASSES
from tensorquay.runtime.primitives.record import signature
from tensorquay.runtime.primitives.sources import PARAMETER

OPTIMIZER_TABLE = tables.TableSpec(
    "optimizer", ("optimize", "passes"), frozenset({"optimize"}), header_size=tables.SLOT_SIZE
)


class GraphOptimizer:
    """The base of an optimizer plugin.

    It may declare ``struct_size``: 8 bytes, and 8 more for each method below that it knows of.
    """

    def optimize(self, graph: Graph) -> Graph:
        """A graph that computes the same, usually from `Graph.rewrite`. Required.

        It must keep the feeds, each fetch's name, shape and dtype, and the preserved nodes.
        """
        raise NotImplementedError

    def passes(self) -> Mapping[str, bool | None]:
        """Built-in passes to switch on or off. None, or no entry, leaves the user's setting."""
        return {}


class Registered(NamedTuple):
    """A plugin that has been validated."""

    name: str
    optimize: Callable[[Graph], Graph]
    passes: tuple[tuple[str, bool], ...]


def admit(name: str, plugin: GraphOptimizer) -> Registered:
    table = tables.python_table(OPTIMIZER_TABLE, plugin, GraphOptimizer)
    members: dict[str, Any] = tables.validate(OPTIMIZER_TABLE, table, f"the optimizer {name!r}")
    switches = checked_switches(members.get("passes", dict)())
    return Registered(name, members["optimize"], tuple(switches.items()))


def checked_switches(switches: Mapping[str, bool | None]) -> dict[str, bool]:
    """Those of `switches` that turn a pass on or off, if each names one."""
    if not isinstance(switches, Mapping) or not all(
        isinstance(on, bool | None) for on in switches.values()
    ):
        raise errors.InvalidTypeError(
            f"passes are switched by a dict of names to True, False or None, not {switches!r}"
        )
    if unknown := [name for name in switches if name not in PASSES]:
        raise errors.InvalidArgumentError(
            f"no pass is named {unknown[0]!r}; there are: {', '.join(PASSES)}"
        )
    return {name: on for name, on in switches.items() if on is not None}


def optimize(
    graph: Graph, switches: Mapping[str, bool], plugins: tuple[Registered, ...] = ()
) -> Graph:
    """`graph` after the passes that are on, and after each plugin.

    A plugin's switch overrides the user's; between plugins, off wins. Fusion comes after the
    plugins, so that they see plain operations.
    """
    if not plugins and not any(node.inputs for node in graph._roots):
        return graph
    wishes = sorted((wish for plugin in plugins for wish in plugin.passes), key=lambda w: not w[1])
    enabled = {**dict.fromkeys(PASSES, True), **switches, **dict(wishes)}
    for name, run in PASSES.items():
        if name == "fuse_elementwise":
            for plugin in plugins:
                graph = _run_plugin(plugin, graph)
        if enabled[name]:
            graph = run(graph)
    return graph


def _run_plugin(plugin: Registered, graph: Graph) -> Graph:
    def reject(reason: str) -> NoReturn:
        raise errors.FailedPreconditionError(f"the optimizer {plugin.name!r} {reason}")

    # Noted beforehand, in case the plugin edits the original.
    feeds = list(map(repr, graph.feeds))
    fetches = {name: signature(node) for name, node in graph.fetches.items()}
    preserved = Counter(map(repr, graph.preserved))
    result = plugin.optimize(graph)
    if not isinstance(result, Graph):
        reject(f"returned {type(result).__name__}, not a Graph")
    parameters = {node for node in result.nodes if node._primitive is PARAMETER}
    if (
        tuple(result.feeds) != graph.feeds
        or list(map(repr, result.feeds)) != feeds
        or not parameters <= {*graph.nodes}
    ):
        reject("changed the feeds")
    for name, wanted in fetches.items():
        if (kept := result.fetches.get(name)) is None:
            reject(f"removed the fetch {name!r}")
        if signature(kept) != wanted:
            reject(f"changed the fetch {name!r} from {wanted} to {signature(kept)}")
    if lost := preserved - Counter(map(repr, result.preserved)):
        reject(f"removed or changed the preserved node {next(iter(lost))}")
    ordered = {name: result.fetches[name] for name in fetches}
    return Graph(graph.feeds, ordered, result.preserved, result._unused)
