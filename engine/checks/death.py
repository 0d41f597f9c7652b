"""The report for a check whose process onnxruntime brought down, by a segmentation fault or an abort."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import onnx

from nodewise.engine.deployment import Deployment
from nodewise.engine.errors import BrokenInstallation, Died
from nodewise.engine.formats.onnx_subgraphs import with_nodes
from nodewise.engine.ir.graph import Sample
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.wording import title
from nodewise.engine.runtimes.crash import first_failing, raises
from nodewise.engine.runtimes.known_good import Opener, setup_fault
from nodewise.engine.runtimes.protocol import Runtime


def _kills(work: Callable[..., object], *arguments: object) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            pool.submit(work, *arguments).result()
        except BrokenProcessPool:
            return True
    return False


def explain_death(
    subject: Subject, samples: Iterable[Sample], runtime: Runtime, deployment: Deployment, cause: str
) -> Diagnosis:
    """Runs onnxruntime alone, in processes of its own. Raises Died if it survives: the death was then not its doing."""
    graph = subject.graph
    exposed = with_nodes(subject.proto, graph.nodes, list(graph.producers))
    only_deployed = " That happens only as deployed: as written, with graph optimisations off, it runs."
    ways: tuple[tuple[Opener, onnx.ModelProto, str], ...] = (
        (runtime.open_as_written, exposed, ""),
        (partial(runtime.open_as_deployed, deployment=deployment), subject.proto, only_deployed),
    )
    for feeds in map(subject.feeds, samples if runtime.is_live else ()):
        for opener, model, when in ways:
            if (dies := partial(_kills, raises, opener))(model, feeds):
                if _kills(setup_fault, opener):
                    raise BrokenInstallation(
                        f"The process that ran the model {cause}, but so does one that runs a known-good model. That "
                        "says nothing of this one. `nodewise doctor` says how to mend the installation."
                    )
                node = first_failing(subject.proto, graph, feeds, dies)
                headline = f"onnxruntime brings its process down at {title(node) if node else 'this model'}"
                return Diagnosis("crash", "error", (node.name,) if node else (), headline, f"It {cause}.{when}")
    raise Died(f"The process that ran the model {cause}, so there is no verdict.")
