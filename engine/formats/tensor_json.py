"""Tensors in JSON: nested lists, objects of them, and what Polygraphy saves."""

import base64
import io
import json
from typing import Any

import numpy as np

from nodewise.engine.formats.stored import Stored, TensorSet, unreadable
from nodewise.engine.formats.tensor_bytes import read_npy
from nodewise.engine.ir.graph import HostArray

POLYGRAPHY = "polygraphy_class"


def read_json(data: bytes, file_name: str) -> list[TensorSet]:
    try:
        samples = _samples(json.loads(data, object_pairs_hook=_object))
        titles = [f"{file_name} (sample {n})" if len(samples) > 1 else file_name for n in range(1, len(samples) + 1)]
        return [
            TensorSet(title, [_stored(name, value, title) for name, value in sample.items()])
            for title, sample in zip(titles, samples, strict=True)
        ]
    except json.JSONDecodeError as error:
        raise unreadable(file_name, f"it is not valid JSON, or is cut off ({error})") from error
    except RecursionError as error:
        raise unreadable(file_name, "its lists are nested too deeply") from error
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise unreadable(file_name, "it is not laid out as Polygraphy saves tensors") from error
    except ValueError as error:
        raise unreadable(file_name, error) from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f'it has "{key}" twice')
        found[key] = value
    return found


def _samples(document: Any) -> list[dict[Any, Any]]:
    if isinstance(document, list):
        return document if document and all(isinstance(item, dict) for item in document) else [{None: document}]
    if document.get(POLYGRAPHY) == "RunResults":
        if len(runners := dict(document["lst"])) != 1:
            raise ValueError(
                f"it holds the results of {len(runners)} runners ({', '.join(runners)}). Save those of one"
            )
        return [iteration["outputs"] for iterations in runners.values() for iteration in iterations]
    return [{None: document} if POLYGRAPHY in document else document]


def _stored(name: str | None, value: Any, file_name: str) -> Stored:
    title = "its list" if name is None else f'"{name}"'
    if not isinstance(value, dict):
        return Stored(_array(value, title), file_name, name, typed=False)
    if value.get(POLYGRAPHY) in ("LazyArray", "LazyNumpyArray"):
        value = value["values"]
    if value.get(POLYGRAPHY) == "Tensor":
        raise ValueError(f"{title} is a pickled PyTorch tensor, which nodewise never opens. Save NumPy arrays")
    if value.get(POLYGRAPHY) != "ndarray":
        raise ValueError(f"{title} is an object, where a list of numbers belongs")
    data = base64.b64decode(value["array"], validate=True)
    return Stored(read_npy(io.BytesIO(data), len(data), file_name), file_name, name)


def _array(value: Any, title: str) -> HostArray:
    array = np.array(value, object)
    kinds = set(map(type, array.reshape(-1)))
    if list in kinds:
        raise ValueError(f"the rows of {title} differ in length")
    if kinds == {str}:
        return array
    if not (kinds <= {int, float} or kinds == {bool}):
        words = {str: "text", bool: "true or false", dict: "an object", type(None): "null"}
        raise ValueError(f"{title} holds {next(words[kind] for kind in words if kind in kinds)} among its values")
    return bool_or_numbers(array, kinds, title)


def bool_or_numbers(array: HostArray, kinds: set[type], title: str) -> HostArray:
    """Python's values in the type that holds them. Integers stay integers, since float64 would round the large ones."""
    dtype = (
        bool if kinds == {bool} else np.float64 if kinds != {int} else np.int64 if array.max() < 2**63 else np.uint64
    )
    try:
        return array.astype(dtype)
    except OverflowError as error:
        raise ValueError(f"{title} holds an integer that does not fit 64 bits") from error
