"""``tensorquay cp``."""

from __future__ import annotations

from typing import Any

import click

from tensorquay.cli import transfers


@click.command("cp")
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy directories too.")
@transfers.parameters
def command(**options: Any) -> None:
    """Copy files and directories, between any schemes.

    If TARGET is a directory, or ends in a slash, each SOURCE goes inside it. Every file appears
    whole or not at all.
    """
    transfers.run(move=False, **options)
