"""One node as onnxruntime ran it, to be judged with its own outputs or with others in their place."""

from dataclasses import dataclass, replace

import numpy as np

from tests.support import single_node
from tests.support.planting import check_both_ways


@dataclass
class Traced:
    node: object
    trace: object

    @property
    def outputs(self):
        return [self.trace.on_host(name).copy() for name in self.node.outputs]

    def judged(self, *outputs):
        """The judgement of onnxruntime's outputs, or of these in their place."""
        trace = self.trace.rounded or self.trace
        given = {
            name: np.asarray(y, trace.arrays[name].dtype) for name, y in zip(self.node.outputs, outputs, strict=False)
        }
        return check_both_ways(self.node, replace(trace, arrays={**trace.arrays, **given}))


def traced(device, op, inputs, **settings):
    return Traced(*single_node.traced(device, op, inputs, **settings))
