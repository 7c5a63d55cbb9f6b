"""``tensorquay mv``."""

from __future__ import annotations

from typing import Any

import click

from tensorquay.cli import transfers


@click.command("mv")
@click.option(
    "-r", "-R", "--recursive", is_flag=True, help="Has no effect: directories always move."
)
@transfers.parameters
def command(recursive: bool, **options: Any) -> None:
    """Move files and directories, between any schemes.

    If TARGET is a directory, or ends in a slash, each SOURCE goes inside it. A source is deleted
    only once all of it has arrived.
    """
    transfers.run(move=True, recursive=True, **options)
