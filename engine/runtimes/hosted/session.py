"""A session in a host."""

import itertools
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.errors import Unsupported
from nodewise.engine.formats.onnx_saving import with_weights_in
from nodewise.engine.ir.graph import Graph
from nodewise.engine.ir.values import Array
from nodewise.engine.runtimes.hosted.host import Packed
from nodewise.engine.runtimes.hosted.process import Host
from nodewise.engine.runtimes.protocol import Feeds, ValueInfo

_numbers = itertools.count()


def _given(value: HostValue) -> object:
    if not (isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2):
        return value
    tensor = numpy_helper.from_array(value)
    name = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
    return Packed(name, list(value.shape), np.frombuffer(tensor.raw_data, np.uint8))


def _taken(value: Any) -> HostValue:
    if not isinstance(value, tuple):
        return value
    name, shape, data = value
    code = onnx.TensorProto.DataType.Value(name.upper())
    return numpy_helper.to_array(onnx.TensorProto(data_type=code, dims=shape, raw_data=data.tobytes()))


def packed(feeds: Feeds) -> dict[str, object]:
    """As a driver takes them."""
    return {name: _given(value) for name, value in feeds.items()}


def unpacked(results: Mapping[str, object]) -> dict[str, HostValue]:
    return {name: _taken(value) for name, value in results.items()}


def _close(host: Host, number: int, folder: Path) -> None:
    host.close(number)
    shutil.rmtree(folder, ignore_errors=True)


class HostedSession:
    def __init__(
        self,
        host: Host,
        model: onnx.ModelProto,
        settings: Mapping[str, Any],
        amend: Callable[[bytes], bytes] = lambda data: data,
    ) -> None:
        folder = Path(tempfile.mkdtemp(prefix="nodewise-"))
        self._host, self._number, self._provider = host, next(_numbers), settings["provider"]
        weakref.finalize(self, _close, host, self._number, folder)
        self._stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [value.name for value in model.graph.input if value.name not in self._stored]
        names = {"inputs": inputs, "outputs": [value.name for value in model.graph.output]}
        self._opening = str(path := folder / "model.onnx"), {**settings, **names}
        path.write_bytes(amend(with_weights_in(model, folder / "weights").SerializeToString()))
        self.facts, self.log = host.call(self._number, self._opening, "open")
        self.inputs, self.outputs = ([ValueInfo(*port) for port in self.facts[side]] for side in ("inputs", "outputs"))

    def provider_of(self, node: str) -> str | None:
        return str(self._provider)

    def shows(self, graph: Graph) -> set[str]:
        places = {node.name: place for place, node in enumerate(graph.nodes)}
        kernels = ([places[name] for name in names if name in places] for names in self.facts.get("kernels", ()))
        return {name for kernel in kernels if kernel for name in graph.nodes[max(kernel)].writes}

    def call(self, method: str, *arguments: object) -> Any:
        return self._host.call(self._number, self._opening, method, *arguments)[0]

    def run(self, feeds: Feeds, device: Device | None = None) -> dict[str, Array]:
        taken = {port.name for port in self.inputs}
        if ignored := sorted(self._stored.intersection(feeds) - taken):
            raise Unsupported(f'{self._host.runtime} keeps the default of "{ignored[0]}". Leave that input out.')
        return unpacked(self.call("run", packed({name: value for name, value in feeds.items() if name in taken})))
