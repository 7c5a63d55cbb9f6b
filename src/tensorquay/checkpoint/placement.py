"""Where loaded tensors go: which framework, which device, and whose memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorquay import errors
from tensorquay.checkpoint.collective.resharding import Sharded, companions, read_sharded
from tensorquay.checkpoint.staging import Staged, read_staged
from tensorquay.formats.description import Catalog, StoredTensor
from tensorquay.formats.dtypes import DType
from tensorquay.formats.planner import Planner, Read
from tensorquay.frameworks import Adapter, adapter_for, adapter_named, is_installed
from tensorquay.frameworks.layouts import ShardedAdapter
from tensorquay.text import quote

_COMPARISON_SIZE = 16 << 20  # of each of two tensors that are compared


@dataclass(frozen=True)
class Placement:
    """The `framework` and `device` that a user asked for. None leaves each as it was saved."""

    framework: str | None = None
    device: Any = None

    def __post_init__(self) -> None:
        if self.framework is not None:
            adapter_named(self.framework)

    def choose(self, kinds: set[str]) -> dict[str, tuple[Adapter, Any]]:
        """The adapter and the device for each kind of tensor in a checkpoint."""
        names = {kind: self.framework or _installed_or_numpy(kind) for kind in kinds}
        if self.framework is None and self.device is not None:
            if set(names.values()) != {"numpy"}:  # NumPy arrays among others stay on the host
                return {
                    kind: (adapter_named(name), None if name == "numpy" else self.device)
                    for kind, name in names.items()
                }
            if self.device != "cpu":
                owner = "jax" if type(self.device).__module__.startswith("jax") else "torch"
                names = dict.fromkeys(kinds, owner)
        return {kind: (adapter_named(name), self.device) for kind, name in names.items()}


def fill_tensors(
    catalog: Catalog,
    tensors: Sequence[StoredTensor],
    targets: Mapping[str, Any],
    placement: Placement,
    planner: Planner,
) -> dict[str, Any]:
    """Reads `tensors` into their `targets`, or into new arrays. Returns them all by name."""
    if 0 < len(targets) < len(tensors) and placement.framework in (None, "torch"):
        targets = {**targets, **companions(tensors, targets, catalog.ties)}
    places = placement.choose({t.framework for t in tensors if t.name not in targets})
    repeats = _repeats(catalog, tensors, targets)
    values: dict[str, Any] = dict.fromkeys([tensor.name for tensor in tensors])
    reads: list[Read] = []
    staged: list[Staged] = []
    sharded: list[Sharded] = []
    written: list[tuple[Adapter, Any]] = []
    fresh: list[StoredTensor] = []
    direct: dict[tuple[str, DType], bool] = {}
    for tensor in tensors:
        name, dtype, _, _, kind = tensor
        try:
            if name in repeats:
                continue
            if name in targets:
                target = values[name] = targets[name]
                adapter = adapter_for(target)
                assert adapter
                if isinstance(adapter, ShardedAdapter) and adapter.is_sharded(target):
                    sharded.append((tensor, adapter, target))
                elif (memory := adapter.destination(target)) is None:
                    staged.append(Staged(tensor, adapter, None, target))
                else:
                    reads.append(Read(tensor, memory))
                    written.append((adapter, target))
                continue
            if dtype.hasobject:  # TensorFlow's strings, which only NumPy can hold
                fresh.append(tensor)
                continue
            if (is_direct := direct.get((kind, dtype))) is None:
                adapter, device = places[kind]
                adapter.check(dtype, device)
                is_direct = direct[kind, dtype] = adapter.shares_memory(device)
            if is_direct:
                fresh.append(tensor)
            else:
                staged.append(Staged(tensor, *places[kind], None))
        except errors.InvalidArgumentError as error:
            raise type(error)(f"cannot load {quote(name)} from {catalog.uri}: {error}") from None
    _require_agreement(catalog, tensors, repeats, planner)
    arrays = planner.read_arrays(fresh, also=reads)
    for name, dtype, _, _, kind in fresh:
        adapter, device = places[kind]
        values[name] = arrays[name] if dtype.hasobject else adapter.wrap(arrays[name], device, kind)
    for adapter, target in written:
        adapter.filled(target)
    values.update(read_staged(staged, planner))
    values.update(read_sharded(sharded, planner))
    for name, first in repeats.items():
        own = name in targets and targets[first] is values[first]  # filled in place, not replaced
        values[name] = targets[name] if own else values[first]
    return values


def _installed_or_numpy(kind: str) -> str:
    name = kind.partition(".")[0]
    return name if is_installed(name) else "numpy"


def _repeats(
    catalog: Catalog, tensors: Sequence[StoredTensor], targets: Mapping[str, Any]
) -> dict[str, str]:
    """The names that need no read of their own, each with the name whose tensor it shares."""
    repeats: dict[str, str] = {}
    by_memory: dict[Hashable, str] = {}
    for name, target in targets.items():
        adapter = adapter_for(target)
        # One immutable array in two places is a placeholder, not a tie.
        if adapter and adapter.mutable:
            first = by_memory.setdefault(adapter.identity(target), name)
            if first != name:
                repeats[name] = first
    if catalog.ties:
        by_tie = {catalog.ties.get(name, name): name for name in targets if name not in repeats}
        for tensor in tensors:
            if tensor.name not in targets:
                first = by_tie.setdefault(catalog.ties.get(tensor.name, tensor.name), tensor.name)
                if first != tensor.name:
                    repeats[tensor.name] = first
    return repeats


def _require_agreement(
    catalog: Catalog, tensors: Sequence[StoredTensor], repeats: Mapping[str, str], planner: Planner
) -> None:
    """Two names that share memory in `into` must be stored with one value, or one would be lost."""
    by_name = {tensor.name: tensor for tensor in tensors} if repeats else {}
    for name, first in repeats.items():
        if catalog.ties.get(name, name) == catalog.ties.get(first, first):
            continue
        one, other = by_name[name], by_name[first]
        rest = tuple(map(range, one.shape[1:]))
        rows = max(one.shape[0] * _COMPARISON_SIZE // (one.nbytes or 1), 1) if one.shape else 1
        for start in range(0, one.shape[0] if one.shape else 1, rows):
            region = (range(one.shape[0])[start : start + rows], *rest) if one.shape else None
            a, b = (planner.read_array(tensor, region).tobytes() for tensor in (one, other))
            if a != b:
                raise errors.InvalidArgumentError(
                    f"{quote(name)} and {quote(first)} are one tensor in `into`, "
                    f"but differ in {catalog.uri}"
                )
