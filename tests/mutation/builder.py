"""Writing a network layer by layer, with parts inside functions, branches and loops."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.mutation.editing import LOCAL_DOMAIN, as_function, copy_of, pick

PROBES = 4  # Enough for every setting of two conditions.


def floats(name, shape=None):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


class Builder:
    def __init__(self, rng):
        self.rng = rng
        self.opsets = [helper.make_opsetid("", pick(rng, (18, 21))), helper.make_opsetid(LOCAL_DOMAIN, 1)]
        self.nodes, self.weights, self.functions, self.inputs = [], [], [], []
        self.samplers = {}  # For each input, a function of a generator and the sample's number.
        self.features = set()
        self.side_outputs = {}
        self.numbers = itertools.count()
        self.conditions = 0

    def name(self, stem):
        return f"{stem}_{next(self.numbers):03d}"

    def chance(self, share):
        return self.rng.random() < share

    def input(self, name, sampler):
        example = sampler(np.random.default_rng(0), 0)
        element_type = helper.np_dtype_to_tensor_dtype(example.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element_type, example.shape))
        self.samplers[name] = sampler
        return name

    def constant(self, value, dtype="float32"):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), self.name("w")))
        return self.weights[-1].name

    def integers(self, value):
        return self.constant(value, "int64")

    def weight(self, *shape, fan_in):
        """Trained weights often have heavier tails than a normal distribution."""
        values = self.rng.standard_t(5, shape) * 0.8 if self.chance(0.4) else self.rng.standard_normal(shape)
        return self.constant(values / np.sqrt(fan_in))

    def bias(self, *shape):
        return self.constant(self.rng.normal(0, 0.2, shape))

    def gain(self, *shape):
        return self.constant(self.rng.uniform(0.6, 1.4, shape))

    def op(self, op_type, *inputs, outputs=1, **attributes):
        name = self.name(op_type)
        results = [f"{name}_{place}" for place in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def apart(self, write):
        """The nodes that `write` makes, kept out of the current body, and its result."""
        outer, self.nodes = self.nodes, []
        result = write()
        inner, self.nodes = self.nodes, outer
        return inner, result

    def subgraph(self, write, inputs=()):
        """`write` gives the outputs' declarations. Exporters store a body's weights either in it or at the top."""
        first = len(self.weights)
        nodes, outputs = self.apart(write)
        own = []
        if self.chance(0.4):
            self.weights, own = self.weights[:first], self.weights[first:]
        return helper.make_graph(nodes, self.name("body"), inputs, outputs, own)

    def nested(self, x, block, depth=0):
        """Apply a block, which keeps the shape of `x`, directly or inside up to two bodies."""
        if depth == 2 or self.chance(0.6):
            return block(x)
        wrap = pick(self.rng, [self.function, self.loop] + [self.branch] * 2 * (self.conditions < 2))
        self.features.add(wrap.__name__)
        return wrap(x, lambda inner: self.nested(inner, block, depth + 1))

    def function(self, x, block):
        first = len(self.weights)
        nodes, y = self.apart(lambda: block(x))
        if self.chance(0.3):
            self.weights, own = self.weights[:first], self.weights[first:]
            nodes = [helper.make_node("Constant", [], [t.name], t.name, value=t) for t in own] + nodes
        function, call = as_function(self.name("Block"), nodes, [y], self.opsets)
        self.functions.append(function)
        self.nodes.append(call)
        if self.chance(0.25):
            again = copy_of(call)
            again.name = self.name("call")
            again.input[:], again.output[:] = [y if name == x else name for name in call.input], [f"{again.name}_0"]
            self.nodes.append(again)
        return self.nodes[-1].output[0]

    def branch(self, x, block):
        bit, start = self.conditions, self.rng.integers(2)
        self.conditions += 1

        def taken(number):
            return (number >> bit) % 2 == start

        if self.chance(0.7):
            condition = self.input(f"flag{bit}", lambda _, number: np.array(taken(number)))
        else:
            level = self.input(f"level{bit}", lambda _, number: np.array(0.9 if taken(number) else 0.1, "float32"))
            condition = self.op("Greater", level, self.constant(0.5))
        other = block if self.chance(0.5) else lambda inner: self.op(pick(self.rng, ("Identity", "Tanh")), inner)
        then = self.subgraph(lambda: [floats(block(x))])
        return self.op("If", condition, then_branch=then, else_branch=self.subgraph(lambda: [floats(other(x))]))

    def loop(self, x, block):
        return self.steps(x, self.rng.integers(2, 4), lambda state, _: block(state))

    def steps(self, start, count, step):
        number, going, state = self.name("step"), self.name("going"), self.name("state")
        scalar = helper.make_tensor_value_info
        body = self.subgraph(
            lambda: [scalar(self.op("Identity", going), TensorProto.BOOL, []), floats(step(state, number))],
            [scalar(number, TensorProto.INT64, []), scalar(going, TensorProto.BOOL, []), floats(state)],
        )
        return self.op("Loop", self.integers(count), self.constant(True, "bool"), start, body=body)

    def model(self, outputs):
        """`outputs` gives each tensor's element type and rank."""
        declared = [helper.make_tensor_value_info(name, kind, [None] * rank) for name, (kind, rank) in outputs.items()]
        graph = helper.make_graph(self.nodes, "network", self.inputs, declared, self.weights)
        opsets = self.opsets if self.functions else self.opsets[:1]
        return helper.make_model(graph, opset_imports=opsets, functions=self.functions, ir_version=10)
