"""The ``tensorquay`` command."""

from tensorquay.cli.application import main

__all__ = ["main"]
