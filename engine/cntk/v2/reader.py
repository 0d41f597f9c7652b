"""A CNTK v2 model as a graph: blocks opened, per-axis attributes in NumPy order, and dynamic axes worked out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nodewise.engine.cntk.v2.crop import with_crop_offsets
from nodewise.engine.cntk.v2.dictionary import BATCH_AXIS as BATCH_AXIS
from nodewise.engine.cntk.v2.dictionary import DATA_TYPES
from nodewise.engine.cntk.v2.dynamic import Kind, with_dynamic_axes
from nodewise.engine.cntk.v2.loops import with_loops_folded
from nodewise.engine.errors import InputError
from nodewise.engine.ir.graph import CNTK_DOMAIN, DType, Graph, Node, Port, lengths_key, producers_first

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


def read_graph(model: Record, file_name: str) -> Graph:
    try:
        return replace(_Reader(model).graph(), remarks=tuple(model.get("remarks", ())))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError, RecursionError) as error:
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
            case "UserFunction":  # The file does not say how many outputs it has, so those in use are counted.
                used = (name for other in self.functions.values() for name in other["inputs"])
                count = 1 + max((int(n.rpartition("_")[2]) for n in used if n.startswith(f"{uid}_Output_")), default=0)
            case _:
                count = 1
        return tuple(f"{uid}_Output_{n}" for n in range(count))

    def nodes(self, uid: str) -> list[Node]:
        function = self.functions[uid]
        op, name = _operator(function), function.get("name") or uid
        if op == "Block":  # Its inner functions do the work, and it hands on each result under a uid of its own.
            pairs = zip(self.outputs(function["block_function_composite"]["root"]), self.outputs(uid), strict=True)
            return [Node(name, op, (inner,), (outer,), domain=CNTK_DOMAIN) for inner, outer in pairs]
        attributes = {
            key: value[::-1] if key in PER_AXIS_LISTS else value
            for key, value in function.get("attributes", {}).items()
            if key not in NOT_FOR_INFERENCE
        }
        if op == "UserFunction":
            state = function.get("user_defined_state", {})
            attributes = {"title": state.get("op_name") or state.get("class") or name}
        return [
            Node(name, op, tuple(map(self.resolve, function["inputs"])), self.outputs(uid), attributes, CNTK_DOMAIN)
        ]

    def graph(self) -> Graph:
        uids = [uid for uid, function in self.functions.items() if _operator(function) != "Combine"]
        nodes = producers_first([node for uid in uids for node in self.nodes(uid)])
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
        sequences = [port for port in ports if len(axes[port.name]) == 2]
        owners = {axes[port.name]: lengths_key(port.name) for port in reversed(sequences)}
        kinds = {uid: Kind(types[uid], len(axes[uid]), owners.get(axes[uid])) for uid in variables}
        constants = {uid: variable["value"].to_array() for uid, variable in variables.items() if "value" in variable}
        shapes = {uid: variable["shape"] for uid, variable in variables.items()}
        # A placeholder that refers ahead to a function's output has that output's shape.
        stored = {uid: v["shape"] for uid, v in self.variables.items() if uid in made and min((0, *v["shape"])) == 0}
        return Graph(
            nodes=with_loops_folded(with_dynamic_axes(with_crop_offsets(nodes, shapes), kinds), stored),
            inputs=(*ports, *(Port(lengths_key(port.name), np.dtype("int64"), ("batch",)) for port in sequences)),
            outputs=outputs,
            constants=constants,
            labels=labels,
            lengths={uid: kind.lengths for uid, kind in kinds.items() if kind.lengths},
            dynamic_ranks={uid: kind.rank for uid, kind in kinds.items()},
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
