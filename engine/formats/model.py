"""A model as it was read from the user's file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from nodewise.engine.arrays.mapped import Stamp, stamp_of
from nodewise.engine.errors import InputError
from nodewise.engine.ir.graph import Graph
from nodewise.engine.report.schema import Format


@dataclass(frozen=True)
class Model:
    name: str
    format: Format
    sha256: str  # Of the model's file and its external data, without an archive around them.
    graph: Graph
    proto: onnx.ModelProto | None = None  # What onnxruntime is given. CNTK models have none.
    # What another model, fed the same data, calls these inputs, in that model's order.
    aliases: Mapping[str, str] = field(default_factory=dict)
    timeless: frozenset[str] = frozenset()  # The tensors that were sequences before their time axis was taken out.
    preprocessor: bytes | None = None  # The preprocessor_config.json beside it. It is read only for pictures.
    weights_file: object = None  # Keeps the temporary file in which the large weights of `proto` lie.
    stamps: Mapping[Path, Stamp | None] = field(default_factory=dict)  # Of every file in which they lie.

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Weights are read from their files again and again. If one changes, no result or error can be trusted."""
        try:
            yield
        finally:
            if changed := next((path for path, stamp in self.stamps.items() if stamp_of(path) != stamp), None):
                raise InputError("unreadable", f"{changed.name} was changed while nodewise was reading it. Try again.")
