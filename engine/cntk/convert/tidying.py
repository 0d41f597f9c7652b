"""Leaving out the nodes that a person would not have written. Each function's region is converted on its own."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx
from onnx import TensorProto, numpy_helper

from nodewise.engine.cntk.convert.builder import Region
from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.ir.graph import HostArray

# They round nothing, so a region's proof may take their results from the run, as it does those of earlier regions.
EXACT = "Shape Gather Concat Range Less Unsqueeze Squeeze Transpose Reshape Expand Where Max Min".split()  # noqa: SIM905
LARGEST_SHARED_BYTES = 256


def names_read(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    return (name for node in nested_nodes(nodes) for name in node.input)


def _rename(nodes: Sequence[onnx.NodeProto], renamed: Mapping[str, str]) -> None:
    for node in nested_nodes(nodes):
        node.input[:] = [renamed.get(name, name) for name in node.input]


def tidy(regions: Sequence[Region], weights: dict[str, HostArray], outputs: Collection[str]) -> None:
    """Changes the regions' nodes, and the shapes of the `weights`. A CNTK function's result keeps its name."""
    public = {*outputs, *(name for region in regions[:1] for name in region.names.of.values())}
    _drop_unused(regions, set(outputs), public)
    _share(regions, public)
    _reshape_weights(regions, weights, public, outputs)


def _drop_unused(regions: Sequence[Region], used: set[str], public: set[str]) -> None:
    """A function keeps all its results or none: a sequence's lengths say which of its steps count."""
    for region in reversed(regions):
        kept, made = [], {name for node in region.nodes for name in node.output}
        used |= made & public if made & used else set()
        for node in reversed(region.nodes):
            if used.intersection(node.output):
                used.update(names_read([node]))
                kept.append(node)
        region.nodes = kept[::-1]


def _is_exact(node: onnx.NodeProto) -> bool:
    return node.op_type in EXACT or (node.op_type == "Cast" and node.attribute[0].i == TensorProto.INT32)


def _share(regions: Sequence[Region], public: Collection[str]) -> None:
    """A mask, a shape or a rearranged sequence that several regions need is made once."""
    first: dict[object, str] = {}
    renamed: dict[str, str] = {}
    for region in regions:
        for tensor in region.initializers:
            if tensor.ByteSize() <= LARGEST_SHARED_BYTES + len(tensor.name):
                renamed[tensor.name] = first.setdefault((tensor.data_type, *tensor.dims, tensor.raw_data), tensor.name)
        kept = []
        for node in region.nodes:
            _rename([node], renamed)
            name = node.output[0]
            if _is_exact(node) and name not in public:
                key = node.op_type, *node.input, *(attribute.SerializeToString() for attribute in node.attribute)
                renamed[name] = first.setdefault(key, name)
            kept += [node] * (renamed.get(name, name) == name)
        region.nodes = kept


def _reshape_weights(
    regions: Sequence[Region], weights: dict[str, HostArray], public: Collection[str], outputs: Collection[str]
) -> None:
    """A weight that is only ever read in one other shape is stored in that."""
    nodes = [node for region in regions for node in region.nodes]
    reads = Counter([*names_read(nodes), *outputs])
    constants = {tensor.name: tensor for region in regions for tensor in region.initializers}
    renamed = {}
    for node in nodes:
        if node.op_type == "Reshape" and node.output[0] not in public:
            weight, shape = node.input
            if weight in weights and reads[weight] == 1 and shape in constants:
                with contextlib.suppress(ValueError):  # In a damaged model it may not fit, which the check reports.
                    weights[weight] = weights[weight].reshape(numpy_helper.to_array(constants[shape]))
                    renamed[node.output[0]] = weight
    for region in regions:
        region.nodes = [node for node in region.nodes if node.output[0] not in renamed]
        _rename(region.nodes, renamed)
