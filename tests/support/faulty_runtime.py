"""onnxruntime with faults of our choosing."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.protocol import Arithmetic


@dataclass(frozen=True)
class Opening:
    as_deployed: bool
    deployment: object  # None for the trace of the model as written.
    nodes: int
    session: Callable  # Gives None once the session is gone.


class _Session:
    def __init__(self, real, run, claims=None):
        self._real, self._run, self._claims = real, run, claims

    def provider_of(self, node):
        return self._claims or self._real.provider_of(node)

    def __getattr__(self, name):
        return getattr(self._real, name)

    def run(self, feeds, device=None):
        return self._run(self._real, feeds, device)


def _run(session, feeds, device):
    return session.run(feeds, device)


@dataclass(frozen=True)
class FaultyRuntime(OnnxRuntime):
    """Each `rewrite` changes a copy of the model that a session gets. Each `run` stands in for the session's own."""

    rewrite_as_written: Callable = lambda model, deployment: None
    rewrite_as_deployed: Callable = lambda model, deployment: None
    run_as_written: Callable = _run
    run_as_deployed: Callable = _run
    admits: Callable = lambda deployment: Arithmetic()
    claims: str | None = None  # The provider that it names for every node, in place of the true one.
    opened: list = field(default_factory=list)

    def arithmetic(self, deployment):
        return self.admits(deployment)

    def open_as_written(self, model, deployment=None):
        self.rewrite_as_written(model := copy.deepcopy(model), deployment)
        session = _Session(super().open_as_written(model), self.run_as_written, self.claims)
        return self._noted(session, False, deployment, model)

    def open_as_deployed(self, model, deployment, saving=None):
        self.rewrite_as_deployed(model := copy.deepcopy(model), deployment)
        session = _Session(super().open_as_deployed(model, deployment, saving), self.run_as_deployed)
        return self._noted(session, True, deployment, model)

    def _noted(self, session, as_deployed, deployment, model):
        self.opened.append(Opening(as_deployed, deployment, len(model.graph.node), weakref.ref(session)))
        return session

    def alive(self):
        return [opening.session() is not None for opening in self.opened]


def delivering(change):
    """A runtime whose deployed outputs go through `change`."""

    def run(session, feeds, device):
        return {name: change(values) for name, values in session.run(feeds).items()}

    return FaultyRuntime(run_as_deployed=run)
