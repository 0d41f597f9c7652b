"""The doctor's examination in a child process, since a broken installation can bring that down."""

from collections.abc import Iterator
from dataclasses import dataclass

from nodewise.engine.deployment import Target
from nodewise.engine.report.health import Result
from nodewise.engine.request import DeviceChoice
from nodewise.workers.child import Child, ChildDied

SILENCE_SECONDS = 300  # CuPy compiles its kernels during the first test.
AFRESH = "Install nodewise in a fresh environment, and see that the driver and the processor suit its onnxruntime."


@dataclass(frozen=True)
class Examination:
    device: DeviceChoice
    target: Target | None = None  # With none, the onnxruntime that nodewise imports.


def results_of(examination: Examination) -> Iterator[Result]:
    with Child() as child:
        child.send(examination)
        try:
            while True:
                match child.receive(SILENCE_SECONDS):
                    case {"result": fields}:
                        yield Result(**fields)
                    case {"examined": _}:
                        return
                    case {"error": [_, message, _]}:
                        yield Result("installation", "failed", message)
                        return
                    case _:
                        yield Result("the next test", "failed", f"It hung for {SILENCE_SECONDS} seconds. {AFRESH}")
                        return
        except ChildDied as death:
            yield Result("the next test", "failed", f"The process that ran it {death}. {AFRESH}")
