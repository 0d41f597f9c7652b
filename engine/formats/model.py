"""Opening a model file. Its bytes tell its format; its name does not."""

import hashlib
from dataclasses import dataclass

import onnx

from engine.errors import InputError
from engine.formats import cntk_dictionary, cntk_v1, cntk_v2, onnx_file
from engine.graph import Graph
from engine.report import Format
from engine.request import Source

# Both protobuf formats open with field 1, a version number.
PROTOBUF_MARK = b"\x08"


@dataclass(frozen=True)
class Model:
    name: str
    format: Format
    sha256: str
    graph: Graph
    proto: onnx.ModelProto | None = None  # What onnxruntime is given. CNTK models have none.


def load_model(source: Source) -> Model:
    with source.open() as file:
        data = file.read()
    digest = hashlib.sha256(data).hexdigest()
    if data.startswith(cntk_v1.MARK):
        return Model(source.name, "cntk-v1", digest, cntk_v1.read_graph(data, source.name))
    if (proto := onnx_file.parse(data, source)) is not None:
        return Model(source.name, "onnx", digest, onnx_file.read_graph(proto, source.name), proto)
    if (dictionary := cntk_dictionary.parse(data, source.name)) is not None:
        return Model(source.name, "cntk-v2", digest, cntk_v2.read_graph(dictionary, source.name))
    if not data:
        cause = "the file is empty"
    elif data.startswith((PROTOBUF_MARK, cntk_dictionary.PREFIX)):
        cause = "it begins like one, so it may be cut off or damaged"
    else:
        cause = f"it begins with {data[:24]!r}"
    raise InputError("not_a_model", f"{source.name} is not an ONNX or CNTK model: {cause}.")
