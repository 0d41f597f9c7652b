"""One check in a child process, for the command and the worker alike."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from nodewise.engine.errors import Died, NodewiseError, error_from
from nodewise.engine.report.schema import Report
from nodewise.engine.request import Request
from nodewise.workers.baselines import baseline_of
from nodewise.workers.child import Child, ChildDied
from nodewise.workers.offers import Offer

WATCH_SECONDS = 0.05
OFFER_SECONDS, OFFER_TRIES = 120, 3
# These come from a person, a limit or the kernel's want of memory. No faulty operator raises them.
FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU")
# After one of these the child's memory or its GPU context may be in any state.
TAINTING = ("internal", "out_of_memory")


@dataclass(frozen=True)
class Repairing:
    before: Report
    output: Path
    fatal: tuple[int, ...] = ()  # The steps that have brought earlier children down.


@dataclass(frozen=True)
class Task:
    request: Request
    bundle: Path | None = None  # The folder for reproductions.
    converted: Path | None = None  # The file for a CNTK model's conversion.
    host_memory: int | None = None  # The most that tensors may take of it, in bytes.
    after_death: str | None = None  # How an earlier child ended on this task.
    repairing: Repairing | None = None


@dataclass(frozen=True)
class Errand:
    """Work on a model that gives no verdict: a function of the engine, which returns plain data."""

    function: Literal["run:run", "convert:convert", "sampling:inputs_and_samples", "models.exposing:expose"]
    request: Request
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Status:
    stage: Literal["checking", "finding_crash", "reproducing", "repairing"]
    done: int = 0  # Nodes.
    total: int = 0


@dataclass(frozen=True)
class Result:
    report: Report
    reproductions: list[Path] = field(default_factory=list)

    def without_reproductions(self, cause: NodewiseError) -> "Result":
        """A reproduction that could not be made does not cost the user the report."""
        remarks = [*self.report.remarks, f"The reproductions are incomplete. {cause}"]
        return Result(replace(self.report, remarks=remarks))


Watch = Callable[[Status], None]


def offer_of(child: Child) -> Offer:
    """A child that cannot tell offers the least. Its checks then end with the cause."""
    for _ in range(OFFER_TRIES):
        with contextlib.suppress(ChildDied, OSError):
            child.send(Offer)
            match child.receive(OFFER_SECONDS):
                case {"offer": fields}:
                    return replace(Offer(**fields), others=())
                case {"error": ["installation", message, _]}:
                    return Offer(trouble=message)
        child.stop()
    return Offer()


def run_task(child: Child, task: Task, watch: Watch = lambda status: None) -> Result:
    """Raises NodewiseError if there is no report. `watch` is called many times a second, and may raise to end the task.

    If a crash brings the child down, a fresh one looks for the node.
    """
    held = baseline_of(task.request)
    result = _outlasting_a_crash(child, task, watch)
    return replace(result, report=held(result.report))


def _outlasting_a_crash(child: Child, task: Task, watch: Watch) -> Result:
    try:
        try:
            return attempt(child, task, watch)
        except ChildDied as death:
            if not str(death).endswith(FROM_OUTSIDE):
                return attempt(child, replace(task, after_death=str(death)), watch)
            if child.supervised:  # Nobody is at hand to start a job again.
                return attempt(child, task, watch)
            raise
    except ChildDied as death:
        raise _died(death, "verdict") from None


def _died(death: ChildDied, lacking: str) -> Died:
    hint = " The machine may have run out of memory." * str(death).endswith("SIGKILL")
    return Died(f"The process that ran the model {death}, so there is no {lacking}.{hint}")


def run_errand(child: Child, errand: Errand) -> Any:
    reusable = False
    try:
        child.send(errand)
        while True:
            match child.receive(WATCH_SECONDS):
                case {"returned": value}:
                    reusable = True
                    return value
                case {"error": [code, message, trace]}:
                    reusable = code not in TAINTING
                    raise error_from(code, message, trace)
    except ChildDied as death:
        raise _died(death, "result") from None
    finally:
        if not reusable:
            child.stop()


def attempt(child: Child, task: Task, watch: Watch) -> Result:
    status, result, reusable = Status("finding_crash" if task.after_death else "checking"), None, False
    try:
        child.send(task)
        from pydantic import TypeAdapter  # Here, since the child imports this module too.

        reports = TypeAdapter(Report)
        while True:
            watch(status)
            match child.receive(WATCH_SECONDS):
                case {"status": fields}:
                    status = Status(**fields)
                case {"report": fields}:
                    result = Result(reports.validate_python(fields))
                case {"remark": words} if result:
                    result = Result(replace(result.report, remarks=[*result.report.remarks, words]))
                case {"reproductions": folders} if result:
                    reusable = True
                    return replace(result, reproductions=list(map(Path, folders)))
                case {"error": [code, message, trace]}:
                    reusable = code not in TAINTING
                    raise error_from(code, message, trace)
    except (NodewiseError, ChildDied) as error:
        if result is None:
            raise
        return result.without_reproductions(Died(f"The process {error}.") if isinstance(error, ChildDied) else error)
    finally:
        if not reusable:
            child.stop()
