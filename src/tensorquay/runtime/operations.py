"""The operation builder: one primitive, given its inputs and attributes piece by piece."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from tensorquay import errors
from tensorquay.runtime import primitives
from tensorquay.runtime.context import CPU
from tensorquay.runtime.devices.names import DeviceName
from tensorquay.runtime.dispatch import bind, context_of
from tensorquay.runtime.primitives.record import AttributeMetadata, Primitive
from tensorquay.runtime.tensors import Tensor, as_tensor, listed


class Operation:
    """Builds and runs a primitive by name. It converts no dtypes. One thread uses it at a time.

    Operation("concatenate").add_input_list([a, b]).set_attribute("axis", 0).execute()
    """

    def __init__(self, name: str, *, device: str = "") -> None:
        self._primitive = _find(name)
        self.reset(device=device)

    def reset(self, name: str | None = None, *, device: str = "") -> Self:
        """Forgets the inputs, the attributes and the device, and may change the primitive."""
        if name is not None:
            self._primitive = _find(name)
        self._inputs: list[Tensor] = []
        self._attrs: dict[str, Any] = {}
        return self.set_device(device)

    @property
    def name(self) -> str:
        return self._primitive.name

    @property
    def inputs(self) -> list[Tensor | list[Tensor]]:
        """The inputs so far. A list input is a list, however short."""
        if self._primitive.arity is None and self._inputs:
            return [list(self._inputs)]
        return list(self._inputs)

    @property
    def device(self) -> str:
        """The device that was asked for; after `execute`, the one that was picked."""
        return str(self._placed or self._wanted)

    def set_device(self, name: str) -> Self:
        """Asks for a device. An input on a custom device still takes the operation there."""
        self._wanted = DeviceName.parse(name)
        self._placed: str | None = None
        return self

    def add_input(self, value: Any) -> Self:
        """Adds the next input: a tensor, or what `runtime.tensor` takes."""
        if self._primitive.arity is None:
            raise errors.InvalidArgumentError(f"{self.name} takes a list: use add_input_list")
        if len(self._inputs) == self._primitive.arity:
            raise errors.InvalidArgumentError(f"{self.name} has all of its inputs")
        self._inputs.append(as_tensor(value))
        return self

    def add_input_list(self, values: Iterable[Any]) -> Self:
        """Gives a primitive that takes a list, such as concatenate, all of its inputs."""
        if self._primitive.arity is not None or self._inputs:
            raise errors.InvalidArgumentError(f"{self.name} takes no list here")
        self._inputs = [as_tensor(value) for value in listed(values)]
        return self

    def set_attribute(self, name: str, value: Any) -> Self:
        """Sets an attribute, if `value` has its type."""
        self._attrs[name] = self._primitive.convert(name, value)
        return self

    def attribute_metadata(self, name: str) -> AttributeMetadata:
        """The type and size of an attribute that has been set."""
        if name not in self._attrs:
            raise errors.NotFoundError(f"{self.name} has no value for an attribute {name!r}")
        return self._primitive.attributes[name].describe(self._attrs[name])

    def execute(self) -> Tensor:
        """Runs the operation. The builder is unchanged, so it can run again."""
        inputs = tuple(self._inputs)
        attrs = self._primitive.checked(len(inputs), self._attrs)
        device = None
        if str(self._wanted) and all(each._device is CPU for each in inputs):
            device = context_of(inputs)._find_device(str(self._wanted))
        result = bind(self._primitive, inputs, attrs, device)
        self._placed = result.device
        return result


def _find(name: str) -> Primitive:
    primitive = primitives.find(name)
    if primitive.arity == 0 or name == "fused":
        raise errors.InvalidArgumentError(f"only the engine makes {name} operations")
    return primitive
