"""Gradients that were recorded elsewhere, and the weights of the outputs that they are the gradients of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.linking import key_table, link, suggestion
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.module_gradients import ModuleGradients
from nodewise.engine.formats.stored import Stored
from nodewise.engine.formats.tensors import load_sets
from nodewise.engine.ir.graph import HostArray, lengths_key
from nodewise.engine.ir.precision import is_float
from nodewise.engine.request import Source

SUFFIX = ".grad"


@dataclass(frozen=True)
class Gradients:
    file: str = ""
    arrays: dict[str, HostArray] = field(default_factory=dict)  # By the model's names.
    keys: dict[str, str] = field(default_factory=dict)  # What the file calls each.
    module: ModuleGradients | None = None  # If a module made them. The arrays are then yet to be found in the model.


def read_gradients(model: Model, source: Source) -> Gradients:
    graph = model.graph
    names = list(dict.fromkeys([*(port.name for port in graph.inputs), *graph.constants, *graph.producers]))
    return _read(model, source, key_table(graph, graph.outputs) | key_table(graph, names), (), "tensor")


def read_output_gradients(model: Model, source: Source) -> Gradients:
    return _read(model, source, key_table(model.graph, model.graph.outputs), model.graph.outputs, "output")


def _read(model: Model, source: Source, table: Mapping[str, str], order: Sequence[str], what: str) -> Gradients:
    sets = load_sets(source)
    if len(sets) > 1:
        raise InputError("wrong_options", f"{source.name} holds {len(sets)} samples, and gradients belong to one.")
    try:
        if module := ModuleGradients.of({s.called: s.values for found in sets for s in found.tensors}):
            return Gradients(source.name, module=module)
    except ValueError as error:
        raise InputError("not_tensors", f"{source.name} is a damaged recording of a module's gradients.") from error
    table = {**table, **{key + SUFFIX: name for key, name in table.items()}}
    # A sequence's lengths are the model's to compute, so those that are stored beside it are not needed.
    lengths = {lengths_key(key) for key, name in table.items() if name in model.graph.lengths}
    given = [stored for found in sets for stored in found.tensors + found.outputs if stored.name not in lengths]
    (links,) = link([given], table, order)
    for stored in links.spare:
        if not (stored.key or stored.name):
            raise InputError("unknown_tensor", f"{stored.file} holds an unnamed tensor. Give it as NAME=FILE.")
        hint = suggestion(stored.called, list(table))
        raise InputError("unknown_tensor", f'{stored.file} holds "{stored.called}", no {what} of {model.name}.{hint}')
    if not links.linked:
        raise InputError("not_tensors", f"{source.name} holds no gradients.")
    named = {name: replace(s, name=s.key or s.name or s.stem or name) for name, s in links.linked.items()}
    return Gradients(source.name, {n: _array(s) for n, s in named.items()}, {n: s.called for n, s in named.items()})


def _array(stored: Stored) -> HostArray:
    array = stored.values
    if not stored.shaped or not isinstance(array, np.ndarray):
        raise InputError("wrong_shape", f"{stored.file} stores no shape, so it can hold inputs only. Give an .npz.")
    if is_float(array.dtype):
        return array
    if array.dtype.kind not in "biu":
        raise InputError("wrong_type", f'"{stored.called}" in {stored.file} holds no numbers.')
    return array.astype(np.float64)
