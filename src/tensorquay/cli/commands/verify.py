"""``tensorquay verify``."""

from __future__ import annotations

import click

from tensorquay.checkpoint.verifying import verify
from tensorquay.cli import output
from tensorquay.text import format_size, listing


@click.command("verify")
@click.argument("uri")
@click.option("--require-checksums", is_flag=True, help="Fail if any tensor has no checksum.")
@output.quiet_option
def command(uri: str, require_checksums: bool, quiet: bool) -> None:
    """Read a whole checkpoint and compare it with its checksums."""
    result = verify(uri, progress=not quiet and output.wants_progress())
    summary = f"{uri}: read {format_size(result.nbytes)}; {len(result.verified)} tensors verified"
    if result.unverified:
        summary += (
            f"; {len(result.unverified)} have no checksum, so only their layout was checked: "
            f"{listing(result.unverified, 3)}"
        )
    if result.unverified and require_checksums:
        raise click.ClickException(summary)
    output.line(summary)
