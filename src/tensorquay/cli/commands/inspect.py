"""``tensorquay inspect``."""

from __future__ import annotations

import math

import click

from tensorquay.cli import output
from tensorquay.formats.opening import open_catalog
from tensorquay.text import format_size, quote, summary


@click.command("inspect")
@click.argument("uri")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(uri: str, as_json: bool) -> None:
    """List a checkpoint's tensors, from its headers alone."""
    with open_catalog(uri) as catalog:
        tensors = catalog.select(catalog.names)
    if catalog.omissions:
        output.notice(f"not shown: {summary(catalog.omissions)}")
    total = sum(tensor.nbytes for tensor in tensors)
    if as_json:
        rows = [
            {
                "name": tensor.name,
                "dtype": tensor.dtype.name,
                "shape": tensor.shape,
                "nbytes": tensor.nbytes,
                "checksummed": tensor.checksummed,
            }
            for tensor in tensors
        ]
        overview = {"uri": uri, "format": catalog.format, "nbytes": total}
        output.as_json({**overview, "metadata": catalog.metadata, "tensors": rows})
        return
    output.table(
        ["name", "dtype", "shape", "size"],
        ((t.name, t.dtype.name, list(t.shape), format_size(t.nbytes)) for t in tensors),
        right=["size"],
    )
    elements = sum(math.prod(tensor.shape) for tensor in tensors)
    output.line(
        f"{len(tensors)} tensors, {elements:,} elements, {format_size(total)} ({catalog.format})"
    )
    for key, value in catalog.metadata.items():
        output.line(f"{key}: {quote(value)}")
