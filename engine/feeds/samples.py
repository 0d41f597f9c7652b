"""A model's inputs from the user's files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import fit, title_of
from nodewise.engine.feeds.images.filling import with_pictures_prepared
from nodewise.engine.feeds.inputs import gather_inputs
from nodewise.engine.formats.limits import MAX_CONFIG_BYTES
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.pictures import Pictures
from nodewise.engine.formats.stored import Stored
from nodewise.engine.ir.graph import Graph, Sample, lengths_key
from nodewise.engine.report.remarks import remark
from nodewise.engine.request import PREPROCESSOR, ImageOptions, Source


def read_samples(model: Model, sources: Sequence[Source], images: ImageOptions | None = None) -> list[Sample]:
    """A preprocessor_config.json among the files comes before the model's own."""
    for source in (source for source in sources if source.name == PREPROCESSOR):
        with source.open() as file:
            model = replace(model, preprocessor=file.read(MAX_CONFIG_BYTES))
    gathered, images = gather_inputs(model, sources), images or ImageOptions()
    if images != ImageOptions() and not any(isinstance(s.values, Pictures) for g in gathered for s in g.values()):
        raise InputError("wrong_options", "The options for images apply to PNG and JPEG inputs, and none was given.")
    return [_fit_sample(model, one) for given in gathered for one in with_pictures_prepared(model, given, images)]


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
