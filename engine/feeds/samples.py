"""A model's inputs from the user's files, or made up when there are none."""

from collections.abc import Mapping, Sequence

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import fit, title_of
from nodewise.engine.feeds.inputs import gather_inputs, required_inputs
from nodewise.engine.feeds.linking import key_table, suggestion
from nodewise.engine.formats.limits import require_tensor
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.stored import Stored
from nodewise.engine.ir.graph import CNTK_DOMAIN, Graph, Sample, describe, lengths_key
from nodewise.engine.ir.precision import is_float
from nodewise.engine.report.remarks import remark
from nodewise.engine.request import Options, Source

# For a generated input, a free first axis is taken for the batch. Other free axes get a size that a stack of five
# halvings survives.
GENERATED_BATCH, GENERATED_SIZE = 1, 32


def read_samples(model: Model, sources: Sequence[Source]) -> list[Sample]:
    return [_fit_sample(model, given) for given in gather_inputs(model, sources)]


def _fit_sample(model: Model, given: Mapping[str, Stored]) -> Sample:
    ports = [port for port in model.graph.inputs if port.name in given]
    sample = {port.name: fit(model, port, given[port.name]) for port in ports}
    _complete_dynamic_axes(model.graph, sample, ", ".join(dict.fromkeys(g.file for g in given.values())))
    return sample


def _complete_dynamic_axes(graph: Graph, sample: Sample, where: str) -> None:
    """CNTK inputs share one batch axis, and those on one sequence axis share their lengths."""
    batched = [name for name in sample if graph.dynamic_ranks.get(name)]
    for name in batched:
        array, first, title = sample[name], batched[0], title_of(graph, name)
        if len(array) != len(sample[first]):
            problem = f"{len(sample[first])} samples of {title_of(graph, first)} but {len(array)} of {title}"
            raise InputError("wrong_shape", f"{where} holds {problem}.")
    for name in (name for name in batched if name in graph.lengths):
        array, title, key = sample[name], title_of(graph, name), lengths_key(name)
        peers = [peer for peer in batched if graph.lengths.get(peer) == graph.lengths[name]]
        shared = next((sample[lengths_key(peer)] for peer in peers if lengths_key(peer) in sample), None)
        if shared is None:
            shared = np.full(len(array), array.shape[1], np.int64)
            remark(f"No lengths were given for {title}, so every sequence fills its time axis.")
        lengths = sample.setdefault(key, shared)
        if len(lengths) != len(array) or np.any((lengths < 0) | (lengths > array.shape[1])):
            problem = f"{len(array)} lengths, none above {array.shape[1]}"
            raise InputError("wrong_shape", f"The sequences {title} in {where} need {problem}.")
        if not np.array_equal(lengths, shared) or array.shape[1] != sample[peers[0]].shape[1]:
            problem = f"{title} shares its sequence axis with another input, but not its lengths"
            raise InputError("wrong_shape", f"In {where}, {problem}.")


def generate_sample(model: Model, options: Options) -> Sample:
    graph, ports = model.graph, required_inputs(model.graph)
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
                "missing_input", f"Cannot generate {title_of(graph, port.name)} of {model.name}; give {need}."
            )
        shape = shapes.get(port.name) or [
            size if isinstance(size, int) else chosen.get(size, GENERATED_SIZE if axis else GENERATED_BATCH)
            for axis, size in enumerate(port.shape or ())
        ]
        require_tensor(f"Generated, the input {title_of(graph, port.name)} of {model.name}", shape, port.dtype.itemsize)
        # Integers are often indices or masks, and 0 and 1 suit both.
        values = (
            random.standard_normal(shape)
            if is_float(port.dtype) and port.name not in indices
            else random.integers(0, 2, shape)
        )
        given[port.name] = np.asarray(values).astype(port.dtype)
    if given:
        listed = ", ".join(f"{title_of(graph, n)} {describe(a.dtype, a.shape)}" for n, a in given.items())
        remark(f"No inputs were given, so they were generated with seed {options.seed}: {listed}.")
    return _fit_sample(model, {name: Stored(array, "the shape given") for name, array in given.items()})
