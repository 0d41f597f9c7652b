"""How far two honest runtimes may differ at a tensor deep in a model. engine/perturb.py measures it."""

from collections.abc import Collection

from engine.device import Array
from engine.graph import Graph
from engine.perturb import Keep, measure_spread
from engine.samples import Sample
from engine.values import stacked
from engine.verify.drift import ideal_run
from engine.verify.trace import Trace


def measure_tolerances(graph: Graph, sample: Sample, trace: Trace, names: Collection[str]) -> dict[str, Array]:
    def run(keep: Keep) -> dict[str, Array]:
        steps = ideal_run(trace.device, graph, sample, lambda: trace, keep)
        return {name: stacked(trace.device.xp, made[name].data) for _, made in steps for name in made if name in names}

    return measure_spread(trace.device.xp, run)
