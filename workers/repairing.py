"""One repair in a child process, for the command and the worker alike."""

from dataclasses import replace
from pathlib import Path

from nodewise.engine.errors import Died
from nodewise.workers.child import Child, ChildDied
from nodewise.workers.task import FROM_OUTSIDE, Repairing, Result, Status, Task, Watch, attempt, run_task

MOST_DEATHS = 24


def run_repair(child: Child, task: Task, output: Path, watch: Watch = lambda status: None) -> Result:
    """The model is checked, and then repaired. A candidate that brings the child down is skipped by the next child."""
    repairing, step = Repairing(run_task(child, replace(task, bundle=None), watch).report, output), 0

    def watching(status: Status) -> None:
        nonlocal step
        step = status.done
        watch(status)

    while True:
        try:
            return attempt(child, replace(task, repairing=repairing), watching)
        except ChildDied as death:
            if (
                str(death).endswith(FROM_OUTSIDE)
                or step in (0, *repairing.fatal)
                or len(repairing.fatal) == MOST_DEATHS
            ):
                raise Died(f"The process that ran the model {death}, so there is no repair.") from None
            repairing = replace(repairing, fatal=(*repairing.fatal, step))
