"""``tensorquay convert``."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import Any

import click

from tensorquay import errors
from tensorquay.checkpoint.merging import Tensors, cast
from tensorquay.cli.streaming import Job, job_options
from tensorquay.text import listing, quote


@click.command("convert")
@click.argument("source")
@click.argument("target")
@click.option(
    "--keys",
    metavar="NAMES",
    multiple=True,
    help="Only these tensors: names or patterns such as 'h.0.*'. Repeat it, or use commas.",
)
@job_options
def command(source: str, target: str, keys: Sequence[str], **options: Any) -> None:
    """Write SOURCE as TARGET: any format to any other, streamed in bounded memory.

    TARGET's suffix gives its format; with none it is a directory of safetensors shards.
    """
    job = Job(**options)

    def convert(tensors: Tensors) -> Tensors:
        if keys:
            chosen = {name for key in keys for name in _matches(source, tensors, key)}
            tensors = {name: tensors[name] for name in tensors if name in chosen}
        return cast(tensors, job.dtype)

    job.run(convert, [source], target)


def _matches(source: str, tensors: Tensors, key: str) -> list[str]:
    """A stored name stands for itself, even if it has a comma or a bracket in it."""
    if key in tensors:
        return [key]
    if "," in key:
        parts = [part.strip() for part in key.split(",") if part.strip()] or [""]
        return [name for part in parts for name in _matches(source, tensors, part)]
    if found := [name for name in tensors if fnmatch.fnmatchcase(name, key)]:
        return found
    raise errors.MissingTensorError(
        f"no tensor of {source} matches {quote(key)}; it has {listing(tensors, 5)}"
    )
