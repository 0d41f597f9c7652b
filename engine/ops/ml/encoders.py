"""Looking categories up, and turning maps into tensors and back."""

from dataclasses import replace
from typing import Any

import numpy as np

from nodewise.engine.arrays.device import storable
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType, HostArray
from nodewise.engine.ir.values import STRING, Array, ArrayModule, Container, map_of, sequence_of
from nodewise.engine.ops.ml import ml_op
from nodewise.engine.ops.ml.scores import Ints, Texts, labels_of, strings_of
from nodewise.engine.ops.quantising import FLOAT32
from nodewise.engine.ops.registry import Call, Latitude, Result

UNUSED = "_Unused"
LIST_TYPES: dict[str, DType] = {"int64s": np.dtype(np.int64), "floats": FLOAT32}


def _places(keys: Array, x: Array) -> Array:
    """Where each element last stands among the keys, or -1. A key of NaN matches NaN."""
    if not len(keys):
        return np.full(x.shape, -1)
    order = np.argsort(keys, kind="stable")
    places = order[np.searchsorted(keys[order], x, "right") - 1]
    found = keys[places]
    return np.where((found == x) | ((found != found) & (x != x)), places, -1)


def _looked_up(keys: Array, values: Array, default: object, x: Array) -> Array:
    if len(keys) != len(values):
        raise ValueError(f"there are {len(keys)} keys for {len(values)} values")
    table = np.append(values, np.array(default, values.dtype))
    return table[_places(keys, x).ravel()].reshape(x.shape)


def _either_of_repeated(keys: Array, values: Array, default: object, x: Array) -> Result:
    last = _looked_up(keys, values, default, x)

    def latitude() -> Latitude:
        first = _looked_up(keys[::-1], values[::-1], default, x)
        differ = np.asarray((first != last) & ((first == first) | (last == last)))
        return Latitude(differ, "A key is repeated, and the specification does not say which entry counts.", first)

    return Result(last, dtype=values.dtype, latitude=latitude)


@ml_op("CategoryMapper", widen=False)
def category_mapper(
    xp: ArrayModule,
    x: Array,
    *,
    cats_int64s: Ints = (),
    cats_strings: Texts = (),
    default_int64: int = -1,
    default_string: str = UNUSED,
) -> Result:
    numbers, texts = np.array(cats_int64s, np.int64), strings_of(cats_strings)
    if x.dtype == STRING:
        return _either_of_repeated(texts, numbers, default_int64, x)
    return _either_of_repeated(numbers, texts, default_string, x)


@ml_op("LabelEncoder", widen=False)
def label_encoder_1(xp: ArrayModule, x: Array, *, classes_strings: Texts = (), **defaults: Any) -> Result:
    return category_mapper(xp, x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)


def _column(attributes: dict[str, Any], role: str) -> HostArray:
    """The keys or the values, from whichever attribute holds them."""
    if f"{role}_tensor" in attributes:
        return storable(attributes[f"{role}_tensor"]).ravel()
    if attributes.get(f"{role}_strings"):
        return storable(strings_of(attributes[f"{role}_strings"]))
    for kind, dtype in LIST_TYPES.items():
        if attributes.get(f"{role}_{kind}"):
            return np.array(attributes[f"{role}_{kind}"], dtype)
    raise ValueError(f"it has no {role}")


@ml_op("LabelEncoder", since=2, widen=False)
def label_encoder(
    xp: ArrayModule,
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = UNUSED,
    default_tensor: HostArray | None = None,
    call: Call,
    **attributes: Any,
) -> Result:
    keys, values = _column(attributes, "keys"), _column(attributes, "values")
    by_kind = {"f": default_float, "i": default_int64, "O": default_string}
    default = by_kind[values.dtype.kind] if default_tensor is None else storable(default_tensor).item()
    if call.node.opset < 4:
        return _either_of_repeated(keys, values, default, x)
    return Result(_looked_up(keys, values, default, x), dtype=values.dtype)


@ml_op("OneHotEncoder", widen=False)
def one_hot_encoder(
    xp: ArrayModule, x: Array, *, cats_int64s: Ints = (), cats_strings: Texts = (), zeros: int = 1
) -> Result:
    categories = labels_of(cats_int64s, cats_strings)
    places = _places(categories, np.trunc(x) if x.dtype.kind == "f" else x)
    if not zeros and (places < 0).any():
        raise ValueError("a value is none of the categories, and zeros is 0")
    return Result((places[..., None] == np.arange(len(categories))).astype(np.float32), dtype=FLOAT32)


@ml_op("ZipMap", widen=False)
def zip_map(xp: ArrayModule, x: Array, *, classlabels_int64s: Ints = (), classlabels_strings: Texts = ()) -> Container:
    labels = labels_of(classlabels_int64s, classlabels_strings)
    if x.shape[-1] != len(labels):
        raise ValueError(f"there are {len(labels)} labels for {x.shape[-1]} columns")
    columns = map_of(labels, np.arange(len(labels)))
    return sequence_of(Container("map", (row,), columns.keys) for row in np.atleast_2d(x)[:, columns.items[0]])


def _spread_out(keys: Array, values: Array, wanted: Array) -> Result:
    """One row with the value of each wanted key."""
    row = _looked_up(keys, values, "" if values.dtype == STRING else 0, wanted)
    return Result(row[None], dtype=values.dtype)


@ml_op("DictVectorizer", widen=False)
def dict_vectorizer(
    xp: ArrayModule, x: Container, *, int64_vocabulary: Ints = (), string_vocabulary: Texts = ()
) -> Result:
    return _spread_out(x.keys, x.items[0], labels_of(int64_vocabulary, string_vocabulary))


@ml_op("CastMap", widen=False)
def cast_map(
    xp: ArrayModule, x: Container, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Result:
    values, wanted = x.items[0], x.keys if map_form == "DENSE" else np.arange(max_map)
    if cast_to == "TO_STRING":
        if values.dtype != STRING:
            raise Unsupported("The specification does not say how CastMap spells a float.")
        gaps = Latitude(_places(x.keys, wanted)[None] < 0, "The specification names no text for a key that is absent.")
        return replace(_spread_out(x.keys, values, wanted), latitude=lambda: gaps)
    return _spread_out(x.keys, values.astype(np.float32 if cast_to == "TO_FLOAT" else np.int64), wanted)
