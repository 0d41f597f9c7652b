"""Values that are no tensors: sequences, maps, and the optional that holds nothing.

An optional that holds a value is that value itself, as it is in onnxruntime's interface.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from nodewise.engine.ir.graph import DType, HostArray, Shape

# NumPy and CuPy share no static type.
Array: TypeAlias = Any
ArrayModule: TypeAlias = Any

STRING: DType = np.dtype(object)


@dataclass(frozen=True, eq=False)
class Container:
    """Stands where an array would. Like an array of strings, it has the dtype `object`."""

    kind: Literal["sequence", "map", "nothing"]
    items: tuple[Array, ...] = ()  # A sequence's arrays or maps. A map has one item: the vector of its values.
    keys: HostArray | None = None  # A map's keys, in rising order.
    dtype: ClassVar[DType] = STRING

    @property
    def shape(self) -> Shape:
        return (len(self.items if self.keys is None else self.keys),)

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


NOTHING = Container("nothing")


def sequence_of(items: Iterable[Array]) -> Container:
    return Container("sequence", tuple(items))


def items_of(sequence: Array) -> tuple[Array, ...]:
    if not isinstance(sequence, Container) or sequence.kind != "sequence":
        raise ValueError("it needs a sequence")
    return sequence.items


def map_of(keys: HostArray, values: HostArray) -> Container:
    """A map from two host vectors. Of equal keys, the last one counts."""
    ordered, places = np.unique(keys[::-1], return_index=True)
    return Container("map", (values[::-1][places],), ordered)


def holds_numbers(value: Array) -> bool:
    """Whether it is an array of numbers or Booleans, and not strings or a container."""
    return bool(value.dtype.kind not in "OUS")


def is_numbers(value: object) -> bool:
    """The same for anything that a trace may hold: an array on the host or the device, a list, a dict or None."""
    return hasattr(value, "dtype") and holds_numbers(value)


def arrays_in(value: Array) -> list[Array]:
    return [array for item in value.items for array in arrays_in(item)] if isinstance(value, Container) else [value]


def each_array(value: Array, change: Callable[[Array], Array]) -> Array:
    if isinstance(value, Container):
        return Container(value.kind, tuple(each_array(item, change) for item in value.items), value.keys)
    return change(value)


def layout(value: Array) -> str:
    """Everything about a value but its elements, in words: shapes, lengths and keys."""
    if not isinstance(value, Container):
        return str(list(value.shape))
    if value.keys is not None:
        return f"a map with the keys {value.keys.tolist()}"
    return "nothing" if value.kind == "nothing" else f"a sequence of ({', '.join(map(layout, value.items))})"


def elements(xp: ArrayModule, value: Array) -> Array:
    """An array itself, or all the elements in a container as one vector."""
    if not isinstance(value, Container):
        return value
    arrays = [array.reshape(-1) for array in arrays_in(value)]
    if not arrays:
        return xp.zeros(0)
    return (xp if holds_numbers(arrays[0]) else np).concatenate(arrays)


def stacked(xp: ArrayModule, value: Array) -> Array:
    """A sequence of equally shaped arrays or maps as one array, which is how a tensor file records it."""
    arrays = arrays_in(value)
    if not isinstance(value, Container) or value.kind != "sequence" or len({array.shape for array in arrays}) != 1:
        return value
    return elements(xp, value).reshape(len(arrays), *arrays[0].shape)


def as_array(xp: ArrayModule, value: Array) -> Array:
    """Stacked if it can be, and else its elements."""
    return elements(xp, stacked(xp, value))


@dataclass(frozen=True)
class Tensor:
    """A value on the device, and the type of its elements in the model. They may be held in a wider type than that.

    `data` is an array of numbers, a host array of strings, or a Container of either.
    """

    data: Array
    dtype: DType
