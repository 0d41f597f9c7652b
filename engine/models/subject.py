"""The model under test: the user's ONNX model, or the conversion of their CNTK model."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from nodewise.engine.cntk.convert.layouts import Layout
from nodewise.engine.cntk.convert.model import Conversion, convert
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_weights import lean_copy
from nodewise.engine.ir.graph import Graph, Sample
from nodewise.engine.request import OPSET


@dataclass(frozen=True)
class Subject:
    model: Model  # As the user gave it.
    proto: onnx.ModelProto  # As onnxruntime gets it.
    graph: Graph
    conversion: Conversion | None = None

    @classmethod
    def of(cls, model: Model, opset: int = OPSET) -> "Subject":
        if model.proto is not None:
            return cls(model, model.proto, model.graph)
        conversion = convert(model, opset)
        proto, weights_file = lean_copy(copy.deepcopy(conversion.proto), model.name)
        return cls(replace(model, weights_file=weights_file), proto, read_graph(proto, model.name), conversion)

    @cached_property
    def _targets(self) -> dict[str, str]:
        return self.conversion.targets if self.conversion else {}

    @property
    def layouts(self) -> dict[str, Layout]:
        """Of the CNTK sequences that the converted model holds, and not as [batch, time, ...]."""
        return self.conversion.layouts if self.conversion else {}

    def target(self, name: str) -> str:
        """The ONNX name of one of the user's tensors."""
        return self._targets.get(name, name)

    def feeds(self, sample: Sample) -> Sample:
        return {self.target(name): array for name, array in sample.items()}

    def maker(self, target: str) -> tuple[str, ...]:
        """The node that makes an ONNX tensor, as a finding lists it."""
        return (self.graph.producers[target].name,) if target in self.graph.producers else ()
