"""A node in another type, which has another kernel."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import defs, helper

from nodewise.engine.repair.editing import Builder
from nodewise.engine.repair.facts import require

WIDER_FLOATS = {"float16": "float32", "bfloat16": "float32", "float32": "float64"}
WIDER_INTEGERS = dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32") | {
    "int32": "int64",
    "uint32": "int64",
}
# The type is part of what these compute.
TYPED = ("Cast", "BitCast", "BitShift", "Quantize", "Dequantize", "DynamicQuantize", "QLinear", "Random", "Constant")


def retyped(b: Builder, node: onnx.NodeProto, types: Mapping[str, str]) -> list[str]:
    """Only the tensors that share the first output's type variable change, or else those that share the data's."""
    require(not node.domain and not node.op_type.startswith(TYPED) and not any(a.HasField("g") for a in node.attribute))
    schema = defs.get_schema(node.op_type, b.facts.opset)
    require(schema.inputs)
    given = [formal.type_str for formal in schema.inputs]
    variable = schema.outputs[0].type_str if schema.outputs[0].type_str in given else given[0]
    changes = [bool(name) and given[min(place, len(given) - 1)] == variable for place, name in enumerate(node.input)]
    require(any(changes))
    own = b.facts.dtype(node.input[changes.index(True)])
    require(own.name in types)
    other = np.dtype(types[own.name])
    spelt = f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(other)).lower()})"
    require(any(c.type_param_str == variable and spelt in c.allowed_type_strs for c in schema.type_constraints))
    inputs = [b.cast(name, other) if change else name for name, change in zip(node.input, changes, strict=True)]
    return [
        b.cast(name, own) if name and schema.outputs[min(place, len(schema.outputs) - 1)].type_str == variable else name
        for place, name in enumerate(b.again(node, inputs))
    ]


def wider_type(b: Builder, node: onnx.NodeProto) -> list[str]:
    return retyped(b, node, WIDER_FLOATS | WIDER_INTEGERS)


def single_precision(b: Builder, node: onnx.NodeProto) -> list[str]:
    return retyped(b, node, {"float64": "float32"})
