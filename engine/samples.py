"""Fitting the user's tensors to a model's inputs, or making up tensors when there are none."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.errors import InputError
from engine.formats.model import Model
from engine.formats.tensors import UNNAMED, load_tensors
from engine.graph import CNTK_DOMAIN, Graph, HostArray, Port, describe, lengths_key
from engine.precision import is_float
from engine.request import Options, Source

Sample = dict[str, HostArray]

# For a generated input, a free first axis is taken for the batch. Other free axes get a size that a stack of five
# halvings survives.
GENERATED_BATCH, GENERATED_SIZE = 1, 32


@dataclass(frozen=True)
class Given:
    array: HostArray
    file: str


def key_table(graph: Graph, names: Sequence[str]) -> dict[str, str]:
    """Every key that may stand for one of these tensors: its name, or its CNTK label where that is unique."""
    counts = Counter(graph.labels[name] for name in names if name in graph.labels)
    table = {graph.labels[name]: name for name in names if counts[graph.labels.get(name, "")] == 1}
    table |= {name: name for name in names}
    return {lengths_key(key): lengths_key(name) for key, name in table.items() if name in graph.lengths} | table


def suggestion(key: str, known: Sequence[str]) -> str:
    return "".join(f' Did you mean "{name}"?' for name in difflib.get_close_matches(key, known, n=1))


def _title(graph: Graph, name: str) -> str:
    return f'"{graph.labels[name]}" ({name})' if name in graph.labels else f'"{name}"'


def _declared(port: Port) -> str:
    return describe(port.dtype, ["..."] if port.shape is None else port.shape)


def _required(graph: Graph) -> list[Port]:
    optional = {*graph.constants, *map(lengths_key, graph.lengths)}
    return [port for port in graph.inputs if port.name not in optional]


def read_samples(model: Model, sources: Sequence[Source], remarks: list[str]) -> list[Sample]:
    """Files that fill different inputs are one sample; files that each fill every input are one sample each."""
    graph, required = model.graph, _required(model.graph)
    table = key_table(graph, [port.name for port in graph.inputs])
    if len(required) == 1:
        table.setdefault(UNNAMED, required[0].name)
    files, spare = [], []
    for source in sources:
        tensors = load_tensors(source)
        files.append({table[key]: Given(array, source.name) for key, array in tensors.items() if key in table})
        spare += [key for key in tensors if key not in table]
        if len(files[-1]) < sum(key in table for key in tensors):
            raise InputError("duplicate_input", f"{source.name} holds one input twice, under two of its names.")
    if len(files) < 2 or not all(port.name in file for file in files for port in required):
        files = [_merge(graph, files)]
    for port in required:
        if port.name not in files[0]:
            held = f" Not used: {', '.join(spare[:10])}." if spare else ""
            where = ", ".join(source.name for source in sources) or "any file given"
            raise InputError(
                "missing_input",
                f"{model.name} needs the input {_title(graph, port.name)}, {_declared(port)}, "
                f"which is not in {where}.{held}",
            )
    if spare:
        remarks.append(f"Not inputs of the model, and so not used: {', '.join(dict.fromkeys(spare))}.")
    return [_fit_sample(model, file, remarks) for file in files]


def _merge(graph: Graph, files: Sequence[Mapping[str, Given]]) -> dict[str, Given]:
    merged: dict[str, Given] = {}
    for file in files:
        for name, given in file.items():
            if name in merged:
                raise InputError(
                    "duplicate_input",
                    f"{merged[name].file} and {given.file} both hold the input {_title(graph, name)}. "
                    "Give each input once, or every input in each file.",
                )
            merged[name] = given
    return merged


def _fit_sample(model: Model, given: Mapping[str, Given], remarks: list[str]) -> Sample:
    ports = [port for port in model.graph.inputs if port.name in given]
    sample = {port.name: _fit(model, port, given[port.name], remarks) for port in ports}
    _complete_dynamic_axes(model.graph, sample, ", ".join(dict.fromkeys(g.file for g in given.values())), remarks)
    return sample


def _fits(port: Port, shape: Sequence[int]) -> bool:
    return port.shape is None or (
        len(shape) == len(port.shape)
        and all(isinstance(wanted, str) or wanted == size for wanted, size in zip(port.shape, shape, strict=True))
    )


def _fit(model: Model, port: Port, given: Given, remarks: list[str]) -> HostArray:
    array, title = given.array, _title(model.graph, port.name)
    mismatch = (
        f"The input {title} in {given.file} is {describe(array.dtype, array.shape)}, "
        f"but {model.name} takes {_declared(port)}"
    )
    if not _fits(port, array.shape):
        raise InputError("wrong_shape", f"{mismatch}: the shape is wrong.")
    if array.dtype == port.dtype:
        return array
    if port.dtype.kind == "O" and array.dtype.kind == "U":
        return array.astype(object)
    floats = is_float(array.dtype) and is_float(port.dtype)
    # CNTK holds indices and flags as floats.
    whole = array.dtype.kind in "iu" and (port.dtype.kind in "iu" or port.name in model.graph.dynamic_ranks)
    if not floats and not whole:
        raise InputError("wrong_type", f"{mismatch}: the type is wrong.")
    with np.errstate(over="ignore"):
        converted = array.astype(port.dtype)
    if np.any(np.isfinite(converted) != np.isfinite(array) if floats else converted != array):
        raise InputError("wrong_type", f"{mismatch}, and some values do not fit that type.")
    remarks.append(f"The input {title} was converted from {array.dtype} to {port.dtype}.")
    return converted


def _complete_dynamic_axes(graph: Graph, sample: Sample, where: str, remarks: list[str]) -> None:
    """CNTK inputs share one batch axis, and those on one sequence axis share their lengths."""
    batched = [name for name in sample if graph.dynamic_ranks.get(name)]
    for name in batched:
        array, first, title = sample[name], batched[0], _title(graph, name)
        if len(array) != len(sample[first]):
            problem = f"{len(sample[first])} samples of {_title(graph, first)} but {len(array)} of {title}"
            raise InputError("wrong_shape", f"{where} holds {problem}.")
    for name in (name for name in batched if name in graph.lengths):
        array, title, key = sample[name], _title(graph, name), lengths_key(name)
        peers = [peer for peer in batched if graph.lengths.get(peer) == graph.lengths[name]]
        shared = next((sample[lengths_key(peer)] for peer in peers if lengths_key(peer) in sample), None)
        if shared is None:
            shared = np.full(len(array), array.shape[1], np.int64)
            remarks.append(f"No lengths were given for {title}, so every sequence fills its time axis.")
        lengths = sample.setdefault(key, shared)
        if len(lengths) != len(array) or np.any((lengths < 0) | (lengths > array.shape[1])):
            problem = f"{len(array)} lengths, none above {array.shape[1]}"
            raise InputError("wrong_shape", f"The sequences {title} in {where} need {problem}.")
        if not np.array_equal(lengths, shared) or array.shape[1] != sample[peers[0]].shape[1]:
            problem = f"{title} shares its sequence axis with another input, but not its lengths"
            raise InputError("wrong_shape", f"In {where}, {problem}.")


def generate_sample(model: Model, options: Options, remarks: list[str]) -> Sample:
    graph, ports = model.graph, _required(model.graph)
    table = key_table(graph, [port.name for port in ports])
    for key in options.shapes:
        if key not in table:
            raise InputError("unknown_input", f'{model.name} has no input "{key}".{suggestion(key, list(table))}')
    shapes = {table[key]: shape for key, shape in options.shapes.items()}
    chosen: dict[int | str, int] = {}
    for port in ports:
        if port.name in shapes and port.shape is not None:
            chosen |= {size: n for size, n in zip(port.shape, shapes[port.name], strict=False) if size != "?"}
    indices = {n.inputs[0] for n in graph.nodes if n.domain == CNTK_DOMAIN and n.op in ("Gather", "OneHot", "Where")}
    random, given = np.random.default_rng(options.seed), {}
    for port in ports:
        if port.dtype.kind == "O" or (port.shape is None and port.name not in shapes):
            need = "a file of inputs" if port.dtype.kind == "O" else "its shape"
            raise InputError(
                "missing_input", f"Cannot generate {_title(graph, port.name)} of {model.name}; give {need}."
            )
        shape = shapes.get(port.name) or [
            size if isinstance(size, int) else chosen.get(size, GENERATED_SIZE if axis else GENERATED_BATCH)
            for axis, size in enumerate(port.shape or ())
        ]
        # Integers are often indices or masks, and 0 and 1 suit both.
        values = (
            random.standard_normal(shape)
            if is_float(port.dtype) and port.name not in indices
            else random.integers(0, 2, shape)
        )
        given[port.name] = Given(np.asarray(values).astype(port.dtype), "the shape given")
    if given:
        listed = ", ".join(f"{_title(graph, n)} {describe(g.array.dtype, g.array.shape)}" for n, g in given.items())
        remarks.append(f"No inputs were given, so they were generated with seed {options.seed}: {listed}.")
    return _fit_sample(model, given, remarks)
