"""The table of primitives. Eager, traced, taped and streamed execution all work from it."""

from __future__ import annotations

import copyreg
from collections.abc import Mapping
from types import MappingProxyType

from tensorquay import errors
from tensorquay.runtime.primitives import elementwise, layout, reductions, sources
from tensorquay.runtime.primitives.record import Primitive

TABLE: Mapping[str, Primitive] = MappingProxyType(
    {
        primitive.name: primitive
        for module in (elementwise, layout, reductions, sources)
        for primitive in module.PRIMITIVES
    }
)


def find(name: str) -> Primitive:
    if not isinstance(name, str) or (primitive := TABLE.get(name)) is None:
        raise errors.NotFoundError(
            f"no operation is named {name!r}; there are: {', '.join(sorted(TABLE))}"
        )
    return primitive


# The engine tells primitives apart by identity, so pickling and copying must not make new ones.
copyreg.pickle(Primitive, lambda primitive: (find, (primitive.name,)))
