"""How far two honest runtimes may differ at a tensor deep in a model. engine/interpret/perturb.py measures it."""

from collections.abc import Collection, Mapping
from functools import partial
from types import MappingProxyType

from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.interpret.choices import open_elements
from nodewise.engine.interpret.perturb import Keep, measure_spread
from nodewise.engine.ir.graph import Graph, Sample
from nodewise.engine.ir.values import Array, as_array
from nodewise.engine.ops.onnx.recurrent import AMPLIFIED
from nodewise.engine.ops.registry import Result
from nodewise.engine.runtimes.trace import Trace


def _run(graph: Graph, sample: Sample, trace: Trace, names: Collection[str], keep: Keep) -> dict[str, Array]:
    steps = ideal_run(trace.device, graph, sample, trace.tensor, keep)
    return {name: as_array(trace.device.xp, made[name].data) for _, made in steps for name in made if name in names}


def measure_tolerances(
    graph: Graph,
    sample: Sample,
    trace: Trace,
    names: Collection[str],
    chaotic: Mapping[str, Array] = MappingProxyType({}),
) -> dict[str, Array]:
    """The `chaotic` elements are left out, or their spread would widen that of the others."""
    xp = trace.device.xp

    def run(keep: Keep) -> dict[str, Array]:
        found = _run(graph, sample, trace, names, keep)
        stable = (name for name in chaotic if name in found and found[name].shape == chaotic[name].shape)
        return found | {name: xp.where(chaotic[name], 0, found[name]) for name in stable}

    return measure_spread(xp, run)


def chaotic_elements(graph: Graph, sample: Sample, trace: Trace, names: Collection[str]) -> dict[str, Array]:
    """Those that depend on a recurrence from where it has become chaotic. A few pushed runs cannot bound them."""

    def is_chaotic(result: Result) -> Array | None:
        return next((latitude.where for latitude in result.latitudes() if latitude.reason == AMPLIFIED), None)

    return open_elements(trace.device.xp, partial(_run, graph, sample, trace, names), is_chaotic)
