"""``tensorquay convert``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from tensorquay import errors
from tensorquay.checkpoint.merging import Tensors, cast
from tensorquay.checkpoint.opening import OpenCheckpoint
from tensorquay.cli.selection import choose, exclude_option, keys_option
from tensorquay.cli.streaming import Job, job_options


@click.command("convert")
@click.argument("source")
@click.argument("target")
@keys_option
@exclude_option
@job_options
def command(
    source: str, target: str, keys: Sequence[str], exclude: Sequence[str], **options: Any
) -> None:
    """Write SOURCE as TARGET: any format to any other, streamed in bounded memory.

    TARGET's suffix gives its format; with none it is a directory of safetensors shards.
    """
    job = Job(**options)

    def convert(tensors: OpenCheckpoint) -> Tensors:
        names = choose(source, tensors, keys, exclude)
        tensors.store.catalog.select(names)  # all the headers at once, and not a round trip each
        return cast({name: tensors[name] for name in names}, job.dtype)

    try:
        job.run(convert, [source], target)
    except errors.InvalidTypeError as error:  # the target lacks a dtype
        raise errors.InvalidTypeError(
            f"{error}; leave tensors out with --exclude, or cast floating ones with --dtype"
        ) from error
