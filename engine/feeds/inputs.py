"""Sorting the tensors in the user's files into samples, each with a tensor for every input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.columns import by_heading
from nodewise.engine.feeds.fitting import declared, step_shape, title_of
from nodewise.engine.feeds.images.frame import frame_of
from nodewise.engine.feeds.linking import Links, key_table, link, suggestion
from nodewise.engine.feeds.misspelling import refuse_misspelt
from nodewise.engine.feeds.steps import steps_as_samples
from nodewise.engine.formats.cntk_text import Stream
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.pictures import Pictures
from nodewise.engine.formats.stored import Stored
from nodewise.engine.formats.tensors import load_sets
from nodewise.engine.ir.graph import Graph, Port, lengths_key
from nodewise.engine.report.remarks import remark
from nodewise.engine.request import Source

Given = dict[str, Stored]


def required_inputs(graph: Graph) -> list[Port]:
    optional = {*graph.constants, *map(lengths_key, graph.lengths)}
    return [port for port in graph.inputs if port.name not in optional]


def require_generable(model: Model) -> None:
    if port := next((port for port in required_inputs(model.graph) if port.kind != "tensor"), None):
        raise Unsupported(
            f'The input "{port.name}" is a {port.kind}, which nodewise does not generate. Give a .pb file.'
        )


def gather_inputs(model: Model, sources: Sequence[Source]) -> list[Given]:
    """Files that fill different inputs are one sample; files that each fill every input are one sample each."""
    graph, required = model.graph, required_inputs(model.graph)
    table = {alias: name for name, alias in model.aliases.items()} | key_table(graph, [p.name for p in graph.inputs])
    names = [port.name for port in required]
    order = list(dict.fromkeys([*(name for name in model.aliases if name in names), *names]))
    ports = {port.name: port for port in graph.inputs}
    keyed = {key: ports[name] for key, name in table.items() if name in ports}
    sets = [found for source in sources for found in load_sets(source)]
    groups = [by_heading(steps_as_samples(model, found.tensors), keyed, len(order)) for found in sets]
    links = [_with_streams(model, _with_pictures(model, found)) for found in link(groups, table, order)]
    spare = [stored for found in links for stored in found.spare]
    if len(links) < 2 or not all(name in found.linked for found in links for name in names):
        links = [Links(_merge(graph, [found.linked for found in links]), spare)]
    samples = [found.linked for found in links]
    unfilled = [key for key, name in table.items() if name not in samples[0]]
    for port in required:
        if port.name not in samples[0]:
            where = ", ".join(source.name for source in sources) or "any file given"
            needs = f"{model.name} needs the input {title_of(graph, port.name)}, {declared(port)}"
            raise InputError("missing_input", f"{needs}, which is not in {where}.{_unused(spare, unfilled)}")
    for found in links:
        refuse_misspelt(model, table, found)
    if spare:
        listed = ", ".join(dict.fromkeys(stored.called for stored in spare))
        remark(f"Not inputs of the model, and so not used: {listed}.{_nearest(spare, unfilled)}")
    return samples


def _nearest(spare: Sequence[Stored], keys: Sequence[str]) -> str:
    return next(filter(None, (suggestion(stored.called, keys) for stored in spare[:100])), "")


def _unused(spare: Sequence[Stored], keys: Sequence[str]) -> str:
    if not spare:
        return ""
    nameless = any(not (stored.name or stored.key) or isinstance(stored.values, Stream) for stored in spare)
    advice = " A file of one tensor can be given as NAME=FILE." if nameless else ""
    return f" Not used: {', '.join(stored.called for stored in spare[:10])}.{_nearest(spare, keys) or advice}"


def _with_pictures(model: Model, links: Links) -> Links:
    """Pictures fill the only free input of their shape. A mask or a vector counts only if none has channels."""
    pictures = [stored for stored in links.spare if isinstance(stored.values, Pictures) and not stored.key]
    frames = {port.name: frame_of(model, port) for port in required_inputs(model.graph) if pictures}
    axes = {name: frame.own_axes for name, frame in frames.items() if frame}
    best = [name for name in axes if axes[name] == max(axes.values()) and name not in links.linked]
    if len(pictures) != 1 or len(best) != 1:
        return links
    return Links(links.linked | {best[0]: pictures[0]}, [stored for stored in links.spare if stored not in pictures])


def _with_streams(model: Model, links: Links) -> Links:
    """CNTK's reader gives streams aliases, which a model does not store. So they are also linked by width."""
    linked, graph = dict(links.linked), model.graph
    free = [port for port in required_inputs(graph) if port.name not in linked]
    pairs = [(port, stored) for port in free for stored in links.spare if _suits(model, port, stored)]
    for port, stored in pairs:
        if sum(other is port or rival is stored for other, rival in pairs) == 1:
            linked[port.name] = stored
            remark(f'The stream "{stored.name}" was taken for {title_of(graph, port.name)}, by its width.')
    for name, stored in list(linked.items()):
        if isinstance(stored.values, Stream) and any(port.name == lengths_key(name) for port in graph.inputs):
            linked[lengths_key(name)] = replace(stored, values=stored.values.lengths(), shaped=True)
    return Links(linked, [stored for stored in links.spare if stored not in linked.values()])


def _suits(model: Model, port: Port, stored: Stored) -> bool:
    if not isinstance(stored.values, Stream) or stored.key:
        return False
    shape = step_shape(model, port, stored.values)
    sizes = [size for size in shape if isinstance(size, int)]
    return len(sizes) == len(shape) and stored.values.suits(math.prod(sizes))


def _merge(graph: Graph, files: Sequence[Mapping[str, Stored]]) -> Given:
    merged: Given = {}
    for file in files:
        for name, stored in file.items():
            if merged.setdefault(name, stored) is not stored:
                raise InputError(
                    "duplicate_input",
                    f"{merged[name].file} and {stored.file} both hold the input {title_of(graph, name)}. "
                    "Give each input once, or every input in each file.",
                )
    return merged
