"""Running the built-in passes, and optimizer plugins after them."""

from __future__ import annotations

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
    wishes = members.get("passes", dict)()
    check_pass_names(wishes)
    switches = tuple((each, on) for each, on in wishes.items() if on is not None)
    return Registered(name, members["optimize"], switches)


def check_pass_names(switches: Mapping[str, object]) -> None:
    if not isinstance(switches, Mapping):
        raise errors.InvalidTypeError(f"passes are switched by a dict of names, not {switches!r}")
    if unknown := switches.keys() - PASSES.keys():
        raise errors.InvalidArgumentError(
            f"no pass is named {min(unknown)!r}; there are: {', '.join(PASSES)}"
        )


def optimize(
    graph: Graph, switches: Mapping[str, bool], plugins: tuple[Registered, ...] = ()
) -> Graph:
    """`graph` after the passes that are on, and after each plugin.

    A plugin's switch overrides the user's; between plugins, off wins. Fusion comes after the
    plugins, so that they see plain operations.
    """
    if not plugins and not any(node.inputs for node in graph.roots):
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

    fetches = dict(graph.fetches)  # a copy, in case the plugin edits the original
    result = plugin.optimize(graph)
    if not isinstance(result, Graph):
        reject(f"returned {type(result).__name__}, not a Graph")
    parameters = {node for node in result.nodes if node.primitive is PARAMETER}
    if tuple(result.feeds) != graph.feeds or not parameters <= {*graph.nodes}:
        reject("changed the feeds")
    for name, node in fetches.items():
        if (kept := result.fetches.get(name)) is None:
            reject(f"removed the fetch {name!r}")
        if signature(kept) != signature(node):
            reject(f"changed the fetch {name!r} from {signature(node)} to {signature(kept)}")
    survivors = {repr(node) for node in result.preserved}
    for node in graph.preserved:
        if repr(node) not in survivors:
            reject(f"removed or changed the preserved node {node!r}")
    ordered = {name: result.fetches[name] for name in fetches}
    return Graph(graph.feeds, ordered, result.preserved, result.unused)
