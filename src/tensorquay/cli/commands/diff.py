"""``tensorquay diff``."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import click
import numpy as np

from tensorquay.cli import output
from tensorquay.cli.selection import choose, exclude_option, keys_option
from tensorquay.formats.comparison import Difference, Tolerance, compare
from tensorquay.formats.description import Catalog, StoredTensor
from tensorquay.formats.opening import open_catalog
from tensorquay.formats.structure import Leaf, children, show_path, walk
from tensorquay.progress import progress_bar
from tensorquay.text import quote

_DIFFERENT, _TROUBLE = 1, 2
_ABSENT = object()

_Row = dict[str, Any]


def _tolerance(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not 0 <= value < math.inf:
        raise click.BadParameter(f"{value} is not a finite number from 0 up.")
    return value


@click.command("diff")
@click.argument("a")
@click.argument("b")
@keys_option
@exclude_option
@click.option("--atol", default=0.0, callback=_tolerance, help="Allow numbers this far apart.")
@click.option("--rtol", default=0.0, callback=_tolerance, help="Allow this fraction of B as well.")
@output.json_option
@output.quiet_option
@click.pass_context
def command(
    context: click.Context,
    a: str,
    b: str,
    keys: Sequence[str],
    exclude: Sequence[str],
    atol: float,
    rtol: float,
    as_json: bool,
    quiet: bool,
) -> None:
    """Compare the tensors of two checkpoints, of any formats.

    Names, shapes, dtypes and values count. The status is 0 if they are the same, 1 if they differ,
    and 2 if either cannot be read.
    """
    try:
        with open_catalog(a) as first, open_catalog(b) as second:
            for catalog in (first, second):
                for omission in catalog.omissions:
                    output.notice(f"not compared, in {catalog.uri}: {omission}")
            names = dict.fromkeys([*first.names, *second.names])
            chosen = set(choose(f"{a} with {b}", names, keys, exclude))
            rows = _compare_tensors(first, second, chosen, Tolerance(atol, rtol), quiet)
            values = [] if keys else list(_compare_values(first, second))
    except Exception as error:  # the usual status for a failure would read as "they differ"
        output.failure(error)
        context.exit(_TROUBLE)
    different = [row for row in rows if row["differences"]]
    gaps = [row["largest_difference"] for row in rows if row["largest_difference"] is not None]
    largest = max(gaps, default=None)
    if as_json:
        summary = {"a": a, "b": b, "same": not (different or values), "compared": len(rows)}
        listed = {"tensors": list(map(_as_json, different)), "values": values}
        output.as_json(_as_json({**summary, "largest_difference": largest, **listed}))
    else:
        _show(different, values)
        summary_line = f"{len(different)} of {len(rows)} tensors differ"
        summary_line += f", and {len(values)} other values" if values else ""
        summary_line += f"; the largest difference is {_number(largest)}" if largest else ""
        output.line(summary_line)
    context.exit(_DIFFERENT if different or values else 0)


def _compare_tensors(
    first: Catalog, second: Catalog, chosen: set[str], tolerance: Tolerance, quiet: bool
) -> list[_Row]:
    left, right = (
        {tensor.name: tensor for tensor in side.select([n for n in side.names if n in chosen])}
        for side in (first, second)
    )
    names = [n for n in left if n in right and left[n].shape == right[n].shape]
    pairs = [(left[name], right[name]) for name in names]
    total = sum(a.nbytes + b.nbytes for a, b in pairs)
    with progress_bar("Comparing", total, show=not quiet and output.wants_progress()) as advance:
        results = dict(zip(names, compare(pairs, tolerance, advance), strict=True))
    return [_row(name, left.get(name), right.get(name), results.get(name)) for name in left | right]


def _row(
    name: str, a: StoredTensor | None, b: StoredTensor | None, result: Difference | None
) -> _Row:
    if a and b:
        found = {
            "shape": not result,
            "dtype": a.dtype != b.dtype,
            "values": result and result.count,
        }
    else:
        found = {"only in A": not b, "only in B": not a}
    return {
        "name": name,
        "differences": [kind for kind, present in found.items() if present],
        "a": a and {"dtype": str(a.dtype), "shape": list(a.shape)},
        "b": b and {"dtype": str(b.dtype), "shape": list(b.shape)},
        "differing_elements": result and result.count,
        "non_finite_elements": result and result.non_finite,
        "largest_difference": result and result.largest,
    }


def _compare_values(first: Catalog, second: Catalog) -> Iterator[_Row]:
    """The numbers and text beside the tensors, such as a step. Kinds of container do not count."""
    left, right = (
        {
            path: value
            for path, value in (walk(catalog.structure.tree) if catalog.structure else ())
            if type(value) is not Leaf and children(value) is None
        }
        for catalog in (first, second)
    )
    for path in left | right:
        a, b = (_plain(side.get(path, _ABSENT)) for side in (left, right))
        if a != b and (a == a or b == b):  # two NaNs agree
            shown = (None if value is _ABSENT else _text(value) for value in (a, b))
            yield dict(zip(("path", "a", "b"), (show_path(path), *shown), strict=True))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _text(value: Any) -> str:
    huge = type(value) is int and value.bit_length() > 256  # Python refuses to print the hugest
    return quote(hex(value) if huge else value, 80)


def _show(tensors: list[_Row], values: list[_Row]) -> None:
    def kind(side: _Row | None) -> str:
        return f"{side['dtype']}{side['shape']}" if side else "-"

    def elements(row: _Row) -> str:
        odd = f" ({row['non_finite_elements']:,} NaN or inf)" if row["non_finite_elements"] else ""
        return "-" if row["differing_elements"] is None else f"{row['differing_elements']:,}{odd}"

    lines = [
        [
            *(row["name"], ", ".join(row["differences"]), kind(row["a"]), kind(row["b"])),
            *(elements(row), _number(row["largest_difference"])),
        ]
        for row in tensors
    ]
    lines += [[row["path"], "value", row["a"] or "-", row["b"] or "-", "-", "-"] for row in values]
    if lines:
        output.table(["name", "difference", "A", "B", "elements", "largest"], lines)


def _number(value: int | float | None) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _as_json(row: _Row) -> _Row:
    """JSON has no infinity, which the gap between two huge numbers may round to."""
    return {**row, "largest_difference": "inf"} if row["largest_difference"] == math.inf else row
