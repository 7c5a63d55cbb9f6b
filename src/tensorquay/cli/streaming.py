"""What `convert` and `merge` share: their options, and running a function as a transform."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from tensorquay.checkpoint import transforming
from tensorquay.checkpoint.merging import Tensors
from tensorquay.cli import output
from tensorquay.formats.description import Catalog
from tensorquay.formats.dtypes import DType, dtype_named, is_floating
from tensorquay.formats.structure import Leaf, show_path, walk
from tensorquay.formats.writing import format_for
from tensorquay.text import listing, summary

_Command = TypeVar("_Command", bound=Callable[..., None])

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def _floating(context: click.Context, option: click.Parameter, text: str | None) -> DType | None:
    if text is None:
        return None
    name = text.lower().removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    with contextlib.suppress(TypeError):
        # NumPy's aliases are left out: its "float" has 64 bits, and torch's has 32.
        if name.isidentifier() and is_floating(dtype := dtype_named(name)) and dtype.name == name:
            return dtype
    raise click.BadParameter(f"{text!r} is not a floating dtype such as bfloat16 or float32.")


_OPTIONS = [
    click.option("--dtype", callback=_floating, help="Cast the floating tensors, as to bfloat16."),
    click.option(
        "--format",
        type=click.Choice(["safetensors", "tensorflow", "npy", "npz"], case_sensitive=False),
        help="The output's format, when its suffix does not say.",
    ),
    click.option("--max-shard-size", metavar="SIZE", help="Tensor bytes to a shard, such as 2GB."),
    click.option("--compress", is_flag=True, help="Deflate an .npz."),
    click.option("-n", "--no-clobber", is_flag=True, help="Fail if the output exists."),
    click.option(
        "--memory", metavar="SIZE", default="1GiB", show_default=True, help="The memory budget."
    ),
    click.option("--explain", is_flag=True, help="Print the plan and its cost; write nothing."),
    click.option("--trace", metavar="URI", help="Save a Chrome trace of the run."),
]


def job_options(command: _Command) -> _Command:
    """Adds the options that are the fields of `Job`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class Job:
    """How to write a result."""

    dtype: DType | None
    format: str | None
    max_shard_size: str | None
    compress: bool
    no_clobber: bool
    memory: str
    explain: bool
    trace: str | None

    def run(self, function: Callable[..., Tensors], inputs: Sequence[str], target: str) -> None:
        """Writes ``function(*inputs)`` to `target`, saying what its format cannot carry over."""
        format = format_for(target, self.format)
        rich = format == "safetensors"

        def noted(first: Any, *others: Any) -> Tensors:
            for notice in _left_out(first.store.catalog, format):
                output.notice(notice)
            results = dict(function(first, *others))
            graph = results.get(_OBJECT_GRAPH)
            if graph is not None and graph.dtype == object and format != "tensorflow":
                output.notice(f"left out TensorFlow's object graph, the string {_OBJECT_GRAPH}")
                del results[_OBJECT_GRAPH]
            return results

        if self.explain:
            plan = transforming.explain(noted, inputs, target, memory=self.memory)
            for line in str(plan).splitlines():
                output.line(line)
            return
        transforming.transform(
            noted,
            inputs,
            target,
            memory=self.memory,
            progress=output.wants_progress(),
            format=self.format,
            metadata=None if rich else {},
            flat=not rich,
            overwrite=not self.no_clobber,
            max_shard_size=self.max_shard_size,
            compress=self.compress,
            trace=self.trace,
        )


def _left_out(source: Catalog, format: str) -> list[str]:
    notices = []
    if source.omissions:
        notices.append(f"left out {summary(source.omissions)}, except for dense tensors inside")
    if format == "safetensors":
        return notices
    if source.metadata:
        notices.append(f"left out the metadata {listing(source.metadata)}: {format} has none")
    leaves = walk(source.structure.tree) if source.structure else ()
    if plain := [show_path(path) for path, value in leaves if type(value) is not Leaf]:
        notices.append(f"left out {summary(plain, between=', ')}: {format} holds only tensors")
    return notices
