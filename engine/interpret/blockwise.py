"""Evaluating a large node block by block."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nodewise.engine.arrays.blocks import Box, block_size, boxes
from nodewise.engine.arrays.device import Device
from nodewise.engine.interpret.evaluate import has_body, prepared, widened
from nodewise.engine.interpret.walk import Inputs
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.values import Array, Tensor, holds_numbers
from nodewise.engine.ops.cutting import RULES, Cutting, cutting_of
from nodewise.engine.ops.registry import Result


@dataclass(frozen=True)
class Blockwise:
    device: Device
    node: Node
    inputs: Inputs
    cutting: Cutting

    @classmethod
    def of(cls, device: Device, node: Node, inputs: Inputs) -> "Blockwise | None":
        """None if the node is to be evaluated whole."""
        given = [tensor.data for name, tensor in zip(node.inputs, inputs, strict=True) if tensor and name]
        if (node.domain, node.op) not in RULES or len(given) < len(node.reads) or not all(map(holds_numbers, given)):
            return None
        if math.prod(array.size for array in given) <= block_size(device.xp) or has_body(node):
            return None
        cutting = cutting_of(node, [tensor.data.shape if tensor else () for tensor in inputs])
        if cutting is None:
            return None
        cells = cutting.lead[-1] if cutting.by_columns else math.prod(cutting.lead)
        if cells <= block_size(device.xp, cutting.each, cutting.large) or 0 in cutting.lead:
            return None
        return cls(device, node, inputs, cutting)

    def results(self, ideal: bool = True) -> Iterator[tuple[Box, list[Result]]]:
        """Each block of the outputs in turn."""
        cutting, run = self.cutting, prepared(self.device, self.node, self.inputs, ideal)
        arrays: list[Array] = [tensor.data if tensor else None for tensor in self.inputs]
        parts = []
        for place, (array, axes) in enumerate(zip(arrays, cutting.along, strict=True)):
            if cutting.counted_by and axes:
                array = array.reshape(cutting.lead[-1], -1) if array.shape[0] != cutting.lead[-1] else array
            sizes = () if array is None else array.shape
            along = [axis if size > 1 else None for size, axis in zip(sizes, axes, strict=False)]
            if any(axis is not None for axis in along):
                parts.append((place, array, along))
            else:  # Every block reads all of it.
                arrays[place] = widened(self.node, array)
        uncut = tuple(slice(0, size) for size in cutting.lead[:-1]) if cutting.by_columns else ()
        for cut in boxes(cutting.lead[len(uncut) :], block_size(self.device.xp, cutting.each, cutting.large)):
            box = (*uncut, *cut)
            if cutting.counted_by:
                attributes = {**self.node.attributes, cutting.counted_by: len(range(cutting.lead[-1])[box[-1]])}
                run = prepared(self.device, replace(self.node, attributes=attributes), self.inputs, ideal)
            for place, whole, along in parts:
                arrays[place] = whole[tuple(slice(None) if axis is None else box[axis] for axis in along)]
            yield box, run(arrays)

    def shape_of(self, block: Array) -> tuple[int, ...]:
        """The shape of the output that this is a block of."""
        return (*self.cutting.lead, *block.shape[len(self.cutting.lead) :])

    def tensors(self, keep: Callable[[Sequence[Result]], Sequence[Tensor]], ideal: bool = True) -> list[Tensor]:
        """What `keep` makes of each block's results, joined."""
        wholes: list[Tensor] = []
        for box, results in self.results(ideal):
            kept = keep(results)
            wholes = wholes or [
                Tensor(self.device.xp.empty(self.shape_of(t.data), t.data.dtype), t.dtype) for t in kept
            ]
            for whole, tensor in zip(wholes, kept, strict=True):
                whole.data[box] = tensor.data
        return wholes
