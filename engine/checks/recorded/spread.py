"""How far two honest runtimes may differ at a tensor deep in a model. engine/interpret/perturb.py measures it."""

from collections.abc import Collection

from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.interpret.perturb import Keep, measure_spread
from nodewise.engine.ir.graph import Graph, Sample
from nodewise.engine.ir.values import Array, stacked
from nodewise.engine.runtimes.trace import Trace


def measure_tolerances(graph: Graph, sample: Sample, trace: Trace, names: Collection[str]) -> dict[str, Array]:
    def run(keep: Keep) -> dict[str, Array]:
        steps = ideal_run(trace.device, graph, sample, trace.tensor, keep)
        return {name: stacked(trace.device.xp, made[name].data) for _, made in steps for name in made if name in names}

    return measure_spread(trace.device.xp, run)
