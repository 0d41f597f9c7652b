"""Tensors in JSON: nested lists, objects of them, and what Polygraphy saves."""

import base64
import io
import json
import re
from typing import Any

import numpy as np

from nodewise.engine.formats.cntk_text import read_number
from nodewise.engine.formats.stored import Stored, TensorSet, unreadable
from nodewise.engine.formats.tensor_bytes import read_npy
from nodewise.engine.ir.graph import HostArray

POLYGRAPHY = "polygraphy_class"
# By what stands where the parser stops.
FAULTS = {
    r"//|/\*|#": "a comment, which JSON does not allow",
    r",\s*[\]}]": "a comma after the last item, which JSON does not allow",
    r"['\u2018\u2019\u201c\u201d]": 'quotes other than ", which JSON does not allow',
    r"(True|False|None|nan|-?inf)\b": "a word of Python's. JSON has true, false, NaN and Infinity",
}


def read_json(data: bytes, file_name: str) -> list[TensorSet]:
    try:
        samples = _samples(json.loads(data, object_pairs_hook=_object, parse_float=read_number))
        titles = [f"{file_name} (sample {n})" if len(samples) > 1 else file_name for n in range(1, len(samples) + 1)]
        return [
            TensorSet(title, [_stored(name, value, title) for name, value in sample.items()])
            for title, sample in zip(titles, samples, strict=True)
        ]
    except json.JSONDecodeError as error:
        raise unreadable(file_name, f"it is not valid JSON: {_fault(error)}") from error
    except UnicodeDecodeError as error:
        raise unreadable(file_name, f"it is JSON that is not saved as UTF-8 ({error})") from error
    except RecursionError as error:
        raise unreadable(file_name, "its lists are nested too deeply") from error
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise unreadable(file_name, "it is not laid out as Polygraphy saves tensors") from error
    except ValueError as error:
        raise unreadable(file_name, error) from error


def _fault(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not rest.strip() or error.msg.startswith("Unterminated"):
        return f"it ends too soon, at line {error.lineno}, so it may be cut off"
    if rest[0] in "]}" and before.endswith(","):  # Before Python 3.13, the parser stops after that comma.
        rest = f",{rest}"
    found = next((fault for mark, fault in FAULTS.items() if re.match(mark, rest)), None)
    if found is None and error.msg == "Extra data" and rest[0] in "[{":
        found = "a second document. Put the samples into one list"
    return f"line {error.lineno}, column {error.colno} has {found or f'{rest[:20]!r} ({error.msg})'}"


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
        kind = next(kind for kind in words if kind in kinds)
        first = next(item for item in array.reshape(-1) if type(item) is kind)
        such = f', such as "{first:.30}". Write numbers without quotes' if kind is str else ""
        raise ValueError(f"{title} holds {words[kind]} among its values{such}")
    return _bool_or_numbers(array, kinds, title)


def _bool_or_numbers(array: HostArray, kinds: set[type], title: str) -> HostArray:
    """Python's values in the type that holds them. Integers stay integers, since float64 would round the large ones."""
    dtype = (
        bool if kinds == {bool} else np.float64 if kinds != {int} else np.int64 if array.max() < 2**63 else np.uint64
    )
    try:
        return array.astype(dtype)
    except OverflowError as error:
        raise ValueError(f"{title} holds an integer that does not fit 64 bits") from error
