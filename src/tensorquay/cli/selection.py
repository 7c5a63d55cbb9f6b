"""What `convert`, `merge` and `diff` share: choosing tensors by name or by pattern."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Sequence

import click

from tensorquay import errors
from tensorquay.text import listing, quote

keys_option = click.option(
    "--keys",
    metavar="NAMES",
    multiple=True,
    help="Only these tensors: names or patterns such as 'h.0.*'. Repeat it, or use commas.",
)
exclude_option = click.option(
    "--exclude",
    metavar="NAMES",
    multiple=True,
    help="Leave out these tensors, given as for --keys.",
)


def choose(
    source: str, names: Collection[str], keys: Sequence[str], exclude: Sequence[str]
) -> list[str]:
    """The `names` that the two options leave, in order. A pattern with no match is an error."""
    wanted, unwanted = (
        {name for pattern in patterns for name in _matches(source, names, pattern)}
        for patterns in (keys, exclude)
    )
    return [name for name in names if (name in wanted or not keys) and name not in unwanted]


def _matches(source: str, names: Collection[str], key: str) -> list[str]:
    """A stored name stands for itself, even if it has a comma or a bracket in it."""
    if key in names:
        return [key]
    if "," in key:
        parts = [part.strip() for part in key.split(",") if part.strip()] or [""]
        return [name for part in parts for name in _matches(source, names, part)]
    if found := [name for name in names if fnmatch.fnmatchcase(name, key)]:
        return found
    raise errors.MissingTensorError(
        f"no tensor of {source} matches {quote(key)}; it has {listing(names, 5)}"
    )
