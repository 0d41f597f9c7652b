"""CNTK v1 (BrainScript) files, read as graphs of v2 primitives. docs/cntk-v1.md has the format."""

from nodewise.engine.cntk.v1 import layers, network, sequences, shaping, training, windows  # noqa: F401
from nodewise.engine.cntk.v1.stream import Damage
from nodewise.engine.cntk.v1.translate import translate, with_declined_nodes
from nodewise.engine.cntk.v2 import reader as cntk_v2
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.ir.graph import Graph

MARK = "BCN".encode("utf-16-le")


def read_graph(data: bytes, file_name: str) -> Graph:
    try:
        builder = translate(network.parse(data))
    except Damage as error:
        raise InputError("invalid_model", f"{file_name} is a damaged CNTK v1 model: {error}.") from error
    except Unsupported as error:
        raise Unsupported(f"Cannot read the CNTK v1 model {file_name}: {error}.") from error
    return with_declined_nodes(cntk_v2.read_graph(builder.model(), file_name), builder)
