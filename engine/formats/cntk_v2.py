"""A CNTK v2 model as a graph: blocks opened, per-axis attributes in NumPy order, and dynamic axes worked out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.formats.cntk_dictionary import DATA_TYPES
from engine.graph import CNTK_DOMAIN, DType, Graph, Node, Port, lengths_key, producers_first

Record = Mapping[str, Any]

# An operator's code is its place in this list.
OPERATORS = """
    Negate Sigmoid Tanh ReLU Exp Log Sqrt Floor Abs Reciprocal Softmax Hardmax TransposeAxes Where Slice Dropout
    Reshape Pooling SumAll Plus Minus ElementTimes Equal NotEqual Less LessEqual Greater GreaterEqual PackedIndex
    GatherPacked ScatterPacked Times TransposeTimes Convolution SquaredError CrossEntropyWithSoftmax
    ClassificationError PastValue FutureValue ReduceElements BatchNormalization Clip Select Splice Combine
    RandomSample RandomSampleInclusionFrequency ROIPooling Logistic OptimizedRNNStack ReconcileDynamicAxis LogSoftmax
    LogPlus CosDistance Sin Cos Pass Block Unpooling LambdaRank NDCG EditDistanceError NoOp LabelsToGraph StopGradient
    ELU ForwardBackward CosDistanceWithNegativeSamples OneHot Pow ToSequence ToSequenceLike UnpackSequence Assign
    Gather StableSigmoid RandomDistribution Sinh Cosh UnpackBatch ToBatch Asin Acos Pad Crop Atanh Asinh TopK Squeeze
    ConstantOp LatticeSequenceWithSoftmax Cast EyeLikeOp CustomProxyOp StraightThrough Tan Atan
    ConvolutionSequenceShape
""".split()  # noqa: SIM905
PER_AXIS_LISTS = {"autoPadding", "sharing", "paddingHead", "paddingFoot"}
NOT_FOR_INFERENCE = {
    *("blendTimeConstant", "normalizationTimeConstant", "disableRegularization", "useCuDNNEngine"),
    *("maxTempMemSizeInSamples", "dropoutRate", "rngSeed", "rngOffset", "customAttributes"),
}
BATCH_AXIS = "defaultBatchAxis"


def read_graph(model: Record, file_name: str) -> Graph:
    try:
        return replace(_Reader(model).graph(), remarks=tuple(model.get("remarks", ())))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError("invalid_model", f"{file_name} is a damaged CNTK model: {cause}.") from error


class _Reader:
    def __init__(self, model: Record) -> None:
        self.root: str = model["root"]
        self.variables: dict[str, Record] = {variable["uid"]: variable for variable in model["inputs"]}
        self.functions: dict[str, Record] = {function["uid"]: function for function in model["primitive_functions"]}
        # A block's placeholders and a Combine's outputs are other names for tensors that exist anyway.
        self.aliases: dict[str, str] = {}
        for uid, function in self.functions.items():
            keys = function.get("block_function_composite_arguments_map_keys", ())
            self.aliases.update(
                zip(keys, function.get("block_function_composite_arguments_map_values", ()), strict=True)
            )
            if _operator(function) == "Combine":
                self.aliases.update((f"{uid}_Output_{n}", name) for n, name in enumerate(function["inputs"]))

    def resolve(self, uid: str) -> str:
        return self.resolve(self.aliases[uid]) if uid in self.aliases else uid

    def outputs(self, uid: str) -> tuple[str, ...]:
        function = self.functions[uid]
        match _operator(function):
            case "Combine":
                return tuple(map(self.resolve, function["inputs"]))
            case _ if "outputs" in function:  # A v1 node's result is known by the node's own name.
                return tuple(function["outputs"])
            case "Block":
                count = len(self.outputs(function["block_function_composite"]["root"]))
            case "TopK":
                count = 2
            case "UnpackSequence":
                count = 1 if function["attributes"].get("sequenceUnpackSuppressMaskOutput") else 2
            case _:
                count = 1
        return tuple(f"{uid}_Output_{n}" for n in range(count))

    def node(self, uid: str) -> Node:
        function = self.functions[uid]
        op = _operator(function)
        if op == "Block":  # Its inner functions do the work, and it hands on their results under its own uids.
            inputs, attributes = self.outputs(function["block_function_composite"]["root"]), {}
        else:
            inputs = tuple(map(self.resolve, function["inputs"]))
            attributes = {
                key: value[::-1] if key in PER_AXIS_LISTS else value
                for key, value in function.get("attributes", {}).items()
                if key not in NOT_FOR_INFERENCE
            }
        return Node(function.get("name") or uid, op, inputs, self.outputs(uid), attributes, CNTK_DOMAIN)

    def graph(self) -> Graph:
        uids = [uid for uid, function in self.functions.items() if _operator(function) != "Combine"]
        nodes = producers_first([self.node(uid) for uid in uids])
        made = {name for node in nodes for name in node.outputs}
        outputs = tuple(dict.fromkeys(self.outputs(self.root)))
        given = dict.fromkeys(n for n in (*(n for node in nodes for n in node.inputs), *outputs) if n not in made)
        variables = {uid: self.variables[uid] for uid in given}
        labels = {uid: variable["name"] for uid, variable in variables.items() if variable.get("name")}
        labels |= {
            name: label for uid in uids if (label := self.functions[uid].get("name")) for name in self.outputs(uid)
        }
        # The file lists the sequence axis before the batch axis.
        axes = {uid: tuple(axis.name for axis in reversed(v["dynamic_axis"])) for uid, v in variables.items()}
        # An input that was left as a placeholder has no type (0), and CNTK then takes float32.
        types = {uid: DATA_TYPES[variable["data_type"] or 1] for uid, variable in variables.items()}
        ports = [_port(uid, v, axes[uid], types[uid]) for uid, v in variables.items() if "value" not in v]
        nodes = tuple(_typed(node, axes, types) for node in nodes)
        sequences = [port for port in ports if len(axes[port.name]) == 2]
        owners = {axes[port.name]: lengths_key(port.name) for port in reversed(sequences)}
        return Graph(
            nodes=nodes,
            inputs=(*ports, *(Port(lengths_key(port.name), np.dtype("int64"), ("batch",)) for port in sequences)),
            outputs=outputs,
            constants={uid: variable["value"].to_array() for uid, variable in variables.items() if "value" in variable},
            labels=labels,
            lengths={uid: owners[names] for uid, names in axes.items() if len(names) == 2},
            dynamic_ranks={uid: len(names) for uid, names in axes.items()},
        )


def _operator(function: Record) -> str:
    if "op" not in function:
        return "UserFunction"
    code: int = function["op"]
    return OPERATORS[code] if 0 <= code < len(OPERATORS) else f"Operator{code}"


def _port(uid: str, variable: Record, axes: tuple[str, ...], dtype: DType) -> Port:
    if len(axes) > 2 or (axes and axes[0] != BATCH_AXIS):
        raise ValueError(f"the input {uid} has the dynamic axes {', '.join(axes)}")
    static = (size if size >= 0 else "?" for size in variable["shape"])
    return Port(uid, dtype, (*("batch", "time")[: len(axes)], *static))


def _typed(node: Node, axes: dict[str, tuple[str, ...]], types: dict[str, DType]) -> Node:
    """Give a node the dynamic axes and the type that follow from its inputs, and record them for its outputs."""
    known = [name for name in node.inputs if name in axes]  # Not so along the back edge of a loop.
    leader = max(known, key=lambda name: len(axes[name]), default=None)
    for index, name in enumerate(node.outputs):
        origin = node.inputs[index] if node.op == "Block" and node.inputs[index] in axes else leader
        axes[name] = axes[origin] if origin else ()
        types[name] = types[origin] if origin else np.dtype("float32")
        if node.op == "Cast":
            types[name] = DATA_TYPES[node.attributes["newDataType"]]
    ranks = tuple(len(axes.get(name, ())) for name in node.inputs)
    return replace(node, dynamic_ranks=ranks, result_type=types[node.outputs[0]])
