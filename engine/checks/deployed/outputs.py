"""How far the outputs that the user really gets are from the float64 run."""

from collections.abc import Iterator

from nodewise.engine.checks.deployed.run import Outcome
from nodewise.engine.checks.observe import Observation
from nodewise.engine.compare.comparison import departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.ir.values import is_numbers
from nodewise.engine.report.schema import OutputReport


def deployed_outputs(seen: Observation, outcome: Outcome) -> Iterator[OutputReport]:
    """The float64 run borrows draws and unchecked results from the run as written, so it has no word on those."""
    device = seen.trace.device
    for name, ideal in seen.ideal_outputs.items():
        got = outcome.outputs.get(name)
        if got is None or not is_numbers(got) or seen.first_upstream(name, "random", "unchecked"):
            continue
        found = departure(reducer_for(device.xp), device.upload(got).data, ideal.data)()
        shape = list(got.shape) if got.shape != ideal.data.shape else None
        yield OutputReport(name, None, deployed=found.drift if found else None, deployed_shape=shape)
