"""Lists, tuples and dicts of tensors, as a flat list and a hashable form."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from tensorquay.formats.structure import children

Form = tuple[Any, tuple[tuple[Any, "Form"], ...]] | None
"""A container's type and its labelled children. None is a leaf."""


def flatten(nest: Any) -> tuple[list[Any], Form]:
    leaves: list[Any] = []

    def visit(node: Any) -> Form:
        if isinstance(node, Mapping) and type(node) is not OrderedDict:
            node = dict(node)
        if (pairs := children(node)) is None:
            leaves.append(node)
            return None
        return type(node), tuple((label, visit(child)) for label, child in pairs)

    return leaves, visit(nest)


def unflatten(form: Form, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)

    def build(form: Form) -> Any:
        if form is None:
            return next(remaining)
        kind, pairs = form
        if issubclass(kind, dict):
            return kind((label, build(child)) for label, child in pairs)
        items = [build(child) for _, child in pairs]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)

    return build(form)
