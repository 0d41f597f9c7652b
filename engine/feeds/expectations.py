"""The tensors that each sample is expected to give: those of --expected, or the outputs in test data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TypeProto

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import convert, lacks_batch_axis
from nodewise.engine.feeds.linking import Links, key_table, link, suggestion
from nodewise.engine.feeds.recording import Recording
from nodewise.engine.feeds.steps import steps_as_samples
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_port
from nodewise.engine.formats.stored import Items, Stored
from nodewise.engine.formats.tensors import holds_test_data, load_sets
from nodewise.engine.ir.graph import DType, HostArray, Port, lengths_key
from nodewise.engine.ir.precision import is_float
from nodewise.engine.report.remarks import remark
from nodewise.engine.request import Options, Source


def read_expected(model: Model, source: Source, options: Options) -> list[Recording]:
    """One recording for each sample in the source."""
    sets, recordings = load_sets(source), []
    groups = [steps_as_samples(model, found.outputs or found.tensors) for found in sets]
    if not groups or not all(groups):
        raise InputError("not_tensors", f"{source.name} holds no tensors, so there is nothing to compare.")
    for found, links in zip(sets, _link(model, groups, options), strict=True):
        unmatched, complaints = {}, []
        for stored in links.spare:
            hint = suggestion(stored.called, list(_table(model)))
            hint = hint or f" Its outputs are: {', '.join(model.graph.outputs[:10])}."
            held = f'"{stored.called}", which {model.name} does not have'
            if not (stored.key or stored.name):
                held = f"an unnamed tensor, which could be any of {model.name}. Give it as NAME=FILE"
            complaints.append(f"{stored.file} holds {held}.{hint}")
            # Values are matched among ONNX tensors only.
            if model.proto is None or not (stored.key or stored.name) or isinstance(stored.values, Items):
                raise InputError("unknown_tensor", complaints[-1])
            unmatched[stored.called] = _array(stored.called, stored, None, options)
        recording = _recording(model, found.title, links.linked, options)
        recordings.append(replace(recording, unmatched=unmatched, complaint="".join(complaints[:1])))
    return recordings


def outputs_in_test_data(
    model: Model, sources: Sequence[Source], samples: int, options: Options
) -> list[Recording | None]:
    """For each of the samples that the input files made, the outputs that came with it."""
    if not any(map(holds_test_data, sources)):
        return [None] * samples
    sets = [found for source in sources for found in load_sets(source)]
    groups = [[s for found in sets for s in found.outputs]] if samples == 1 else [found.outputs for found in sets]
    titles = [", ".join(f.title for f in sets if f.outputs)] if samples == 1 else [found.title for found in sets]
    recordings = []
    for title, links in zip(titles, _link(model, groups, options), strict=True):
        if links.spare and not options.outputs:
            problem = f"matches no output of {model.name}, by name or by position"
            raise InputError("unknown_tensor", f"{links.spare[0].file} {problem}.")
        for stored in links.spare:
            remark(f"{stored.file} names none of the chosen outputs, so it was not compared.")
        recordings.append(_recording(model, title, links.linked, options) if links.linked else None)
    return recordings


def _names(model: Model) -> list[str]:
    graph = model.graph
    stored = (name for name in graph.outputs if name in graph.constants)
    return [*(port.name for port in graph.inputs), *graph.producers, *stored]


def _table(model: Model) -> dict[str, str]:
    # A label that several tensors share still means the output that bears it.
    return key_table(model.graph, model.graph.outputs) | key_table(model.graph, _names(model))


def _link(model: Model, groups: Sequence[Sequence[Stored]], options: Options) -> list[Links]:
    return link(groups, _table(model), model.graph.outputs, by_position=not options.outputs)


def _recording(model: Model, title: str, linked: Mapping[str, Stored], options: Options) -> Recording:
    outputs = model.proto.graph.output if model.proto else ()
    # An output may be declared with no type, or with no type of element.
    typed = (value for value in outputs if value.type.tensor_type.elem_type or _is_container(value.type))
    ports = {value.name: read_port(value) for value in typed}
    order = [*_names(model), *map(lengths_key, model.graph.lengths)]
    return Recording(title, {n: _value(n, linked[n], ports.get(n), options) for n in order if n in linked})


def _is_container(declared: TypeProto) -> bool:
    return declared.WhichOneof("value") in ("sequence_type", "optional_type")


def _value(name: str, stored: Stored, port: Port | None, options: Options) -> HostValue:
    if isinstance(stored.values, Items):
        try:
            return stored.values.value_for(port)
        except ValueError as error:
            problem = f'"{name}" in {stored.file} cannot be compared with that output'
            raise InputError("wrong_type", f"{problem}: {error}.") from error
    array = _array(name, stored, port.dtype if port and port.kind == "tensor" else None, options)
    if port and lacks_batch_axis(port, array.shape):
        remark(f'The expected "{name}" had no batch axis, so one of size 1 was added.')
        return array[None]
    return array


def _array(name: str, stored: Stored, dtype: DType | None, options: Options) -> HostArray:
    """`dtype` is the one that the model declares, as it does for outputs."""
    array, where = stored.values, f'"{name}" in {stored.file}'
    if not stored.shaped or not isinstance(array, np.ndarray):
        raise InputError("wrong_shape", f"{stored.file} stores no shape, so it can hold inputs only. Give an .npz.")
    text = dtype is not None and dtype.kind == "O"
    if text and options.budget:
        raise InputError("wrong_options", f"{where} holds strings, to which no budget applies.")
    narrowed = dtype is not None and (array.dtype.kind == "V" or (is_float(dtype) and not stored.typed))
    if dtype is not None and (text or narrowed):
        try:
            return convert(array, dtype, typed=stored.typed)
        except ValueError as error:
            raise InputError("wrong_type", f"{where} cannot be compared with that output: {error}.") from error
    if array.dtype.kind not in "biuf" and not is_float(array.dtype):
        raise InputError("wrong_type", f"{where} holds no numbers. Strings are compared only for a string output.")
    return array
