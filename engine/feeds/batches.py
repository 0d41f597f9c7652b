"""Running a batch piece by piece through a model whose batch size is fixed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.formats.model import Model
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import Graph, HostArray, Sample, lengths_key
from nodewise.engine.request import ImageOptions, Source


def fixed_batch(graph: Graph) -> int | None:
    """The size that the first axis of every input has, if the model allows only one."""
    if any(port.kind != "tensor" for port in graph.inputs):
        return None
    firsts = {port.shape[0] for port in graph.inputs if port.shape and port.name not in graph.constants}
    size = firsts.pop() if len(firsts) == 1 else None
    return size if isinstance(size, int) and size > 0 and not graph.dynamic_ranks else None


def batched_inputs(graph: Graph) -> list[str]:
    if graph.dynamic_ranks:
        with_batch = [port.name for port in graph.inputs if graph.dynamic_ranks.get(port.name)]
        return [*with_batch, *(lengths_key(name) for name in with_batch if name in graph.lengths)]
    return [port.name for port in graph.inputs if port.shape and port.name not in graph.constants]


def batch_size(graph: Graph, sample: Sample) -> int | None:
    sizes = {len(sample[name]) for name in batched_inputs(graph) if sample.get(name) is not None}
    return sizes.pop() if len(sizes) == 1 else None


def read_batches(model: Model, sources: Sequence[Source], images: ImageOptions | None = None) -> list[Sample]:
    """As `read_samples`, but a sample may hold a whole number of the model's fixed batches."""
    try:
        return read_samples(model, sources, images)
    except InputError as error:
        if error.code != "wrong_shape" or (size := fixed_batch(model.graph)) is None:
            raise
        batched = batched_inputs(model.graph)
        ports = (
            replace(p, shape=(str(size), *p.shape[1:])) if p.shape and p.name in batched else p
            for p in model.graph.inputs
        )
        samples = read_samples(replace(model, graph=replace(model.graph, inputs=tuple(ports))), sources, images)
        if any(not (count := batch_size(model.graph, sample)) or count % size for sample in samples):
            raise
        return samples


def piece(graph: Graph, sample: Sample, rows: slice) -> Sample:
    """Some rows of a batch. CNTK sequences lose the padding that those rows do not need."""
    batched = batched_inputs(graph)
    part = {name: array[rows] if name in batched and array is not None else array for name, array in sample.items()}
    for name in graph.lengths.keys() & part.keys():
        part[name] = part[name][:, : part[lengths_key(name)].max(initial=0)]
    return part


def rows_in(value: HostValue, rows: slice, batch: int | None) -> HostValue:
    """Of a result that has an entry for each row of the batch, as a tensor or as ZipMap's sequence."""
    lengths = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return value[rows] if lengths[:1] == (batch,) else value


def rows_of(count: int | None, size: int | None) -> list[slice]:
    """The pieces of a batch of `count`, or one piece with all of it."""
    if not count or not size or count % size:
        return [slice(None)]
    return [slice(start, start + size) for start in range(0, count, size)]


def run_batch(model: Model, sample: Sample, device: Device, *, all_nodes: bool = False) -> dict[str, HostArray]:
    """The pieces' results are joined. A tensor that has no batch axis gets one entry for each piece."""
    size = fixed_batch(model.graph)
    rows = rows_of(batch_size(model.graph, sample), size)
    parts = [piece(model.graph, sample, part) for part in rows] if len(rows) > 1 else [sample]
    pieces = [run_model(model, part, device, all_nodes=all_nodes) for part in parts]
    if len(pieces) == 1:
        return dict(pieces[0])
    whole = {}
    for name, first in pieces[0].items():
        if any(not isinstance(other[name], np.ndarray) or other[name].shape != first.shape for other in pieces):
            raise InputError(
                "wrong_shape", f'The pieces of the batch give "{name}" in different shapes. Run one at a time.'
            )
        whole[name] = (np.concatenate if first.shape[:1] == (size,) else np.stack)([other[name] for other in pieces])
    return whole
