"""The engine alone: a model's tensors, computed in float64 and rounded to the model's own types."""

from collections.abc import Sequence

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.arrays.sequences import without_gaps
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.index_arithmetic import in_own_types
from nodewise.engine.interpret.walk import Inputs, Misfit, walk
from nodewise.engine.ir.graph import CNTK_DOMAIN, HostArray, Node, Sample, lengths_key
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.registry import tensor_of


def cannot_run(model_name: str, node: Node) -> str:
    version = "" if node.domain == CNTK_DOMAIN else f", opset {node.opset}"
    return f'Cannot run node "{node.name}" ({node.op}{version}) in {model_name}'


def misfit_error(model_name: str, misfit: Misfit) -> InputError:
    return InputError("shape_mismatch", f"{cannot_run(model_name, misfit.node)}: {misfit}")


def run_model(model: Model, sample: Sample, device: Device, *, all_nodes: bool = False) -> dict[str, HostArray]:
    graph = model.graph

    def step(node: Node, inputs: Inputs) -> Sequence[Tensor]:
        try:
            if cut := Blockwise.of(device, node, inputs):
                return cut.tensors(lambda results: list(map(tensor_of, results)), ideal=False)
            return [tensor_of(result) for result in evaluate(device, node, inputs, ideal=False)]
        except Misfit as misfit:
            raise misfit_error(model.name, misfit) from misfit
        except Unsupported as error:
            raise type(error)(f"{cannot_run(model.name, node)}. {error}") from error

    given = {**graph.constants, **sample}
    tensors = {name: given[name] for name in graph.outputs if name in given}
    wanted = {*graph.outputs, *graph.lengths.values()}
    for _, made in walk(device, graph, sample, in_own_types(device, graph, step)):
        tensors |= {name: device.download(t) for name, t in made.items() if all_nodes or name in wanted}
    known = {**sample, **tensors}
    shown = {name: array for name, array in tensors.items() if all_nodes or name in graph.outputs}
    lengths = {lengths_key(name): known[graph.lengths[name]] for name in shown if name in graph.lengths}
    return {name: without_gaps(np, graph, known, name, array) for name, array in shown.items()} | lengths
