"""The report for a check whose process onnxruntime brought down, by a segmentation fault or an abort."""

import multiprocessing
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import onnx

from nodewise.engine.arrays.device import choose_device
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.onnx_subgraphs import with_nodes
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.schema import Finding
from nodewise.engine.report.wording import title
from nodewise.engine.request import DeviceChoice, Options
from nodewise.engine.runtimes.crash import first_failing, raises
from nodewise.engine.runtimes.onnxruntime.session import open_as_deployed, open_as_written


def _attempt(
    model: onnx.ModelProto, feeds: Mapping[str, HostArray], choice: DeviceChoice, deployment: Deployment | None
) -> None:
    device = choose_device(choice)
    opener = partial(open_as_deployed, deployment=deployment) if deployment else open_as_written
    raises(partial(opener, device=device), model, feeds)


def _dies(
    choice: DeviceChoice, deployment: Deployment | None, model: onnx.ModelProto, feeds: Mapping[str, HostArray]
) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            pool.submit(_attempt, model, feeds, choice, deployment).result()
        except BrokenProcessPool:
            return True
    return False


def death_finding(subject: Subject, feeds: Mapping[str, HostArray], options: Options, cause: str) -> Finding | None:
    """Runs onnxruntime alone, in processes of its own. None if it survives, for the death was then not its doing."""
    graph = subject.graph
    exposed = with_nodes(subject.proto, graph.nodes, list(graph.producers))
    for deployment, model in ((None, exposed), (options.deployment, subject.proto)):
        dies = partial(_dies, options.device, deployment)
        if dies(model, feeds):
            node = first_failing(subject.proto, graph, feeds, dies)
            message = f"onnxruntime brings its process down at {title(node) if node else 'this model'}. It {cause}."
            if deployment:
                message += " That happens only as deployed: as written, with graph optimisations off, it runs."
            return Finding("crash", "error", [node.name] if node else [], message)
    return None
