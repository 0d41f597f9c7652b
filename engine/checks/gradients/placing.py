"""Finding the tensors of a module's backward pass in its export.

An exporter transposes, folds, splits and merges parameters. One is placed only if the model reads just its values, and
as often as the module does, since its gradient is otherwise not that of one tensor.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nodewise.engine.arrays.device import on_host
from nodewise.engine.checks.gradients.conventions import holds_floats
from nodewise.engine.checks.gradients.runs import Runs
from nodewise.engine.checks.modules.ties import likeness_db
from nodewise.engine.errors import Unsupported
from nodewise.engine.feeds.gradients import SUFFIX, Gradients
from nodewise.engine.formats.module_gradients import ModuleGradients, Recorded, some_of
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import HostArray, Shape
from nodewise.engine.ir.precision import precision_of
from nodewise.engine.ops.traits import Trait, traits_of

ALIKE_UNITS = 2**7  # Of float32, that is 102 dB.
ALIKE_DB = 60.0  # A deep model may be that far from its float64 run.


@dataclass(frozen=True)
class Placed:
    recorded: Gradients
    weights: Gradients
    # Values alone tell these, and an exporter may have led a reader past one. So they only say where a fault lies.
    inner: dict[str, HostArray]
    left_out: list[str]


def place(file: str, module: ModuleGradients, runs: Runs) -> Placed:
    floats = {name: on_host(t.data) for name, t in runs.exact.tensors.items() if holds_floats(t.data)}
    wiring = Wiring(runs.graph, runs.sources.keys() - runs.graph.constants.keys())
    weights = dict(_outputs(module, {name: floats[name] for name in runs.graph.outputs if name in floats}))
    found = [([name], name, each.gradient) for name, each in module.inputs.items() if name in floats]
    found += _parameters(
        module.parameters, {name: x for name, x in floats.items() if name not in wiring.varying}, wiring
    )
    if not found:
        raise Unsupported("The model holds none of the module's parameters as they are, and takes no floats.")
    keys = {name: " + ".join(key + SUFFIX for key in group) for group, name, _ in found}
    placed = {key for group, _, _ in found for key in group}
    inner = {name: x for name, x in floats.items() if name in wiring.varying and name not in runs.sources}
    return Placed(
        Gradients(file, {name: gradient for _, name, gradient in found}, keys, module),
        Gradients(file, weights, {name: name for name in weights}),
        dict(reversed(list(_inner(module, inner)))),
        [name for name in module.parameters if name not in placed],
    )


def _likeness(ours: HostArray, theirs: HostArray) -> float:
    """In dB above what the recording's type lets two runs agree to."""
    if ours.shape != theirs.shape:
        return -np.inf
    finite = np.isfinite(theirs)
    least = min(ALIKE_DB, -20 * np.log10(ALIKE_UNITS * precision_of(theirs.dtype).unit))
    return float(likeness_db(ours[finite].astype(float), theirs[finite].astype(float)) - least)


def _outputs(module: ModuleGradients, ours: dict[str, HostArray]) -> Iterator[tuple[str, HostArray]]:
    for number, each in module.outputs.items():
        scores = {name: _likeness(values, each.values) for name, values in ours.items()}
        if not scores or not scores[best := max(scores, key=scores.__getitem__)] >= 0:
            raise Unsupported(f"No output of the model has the values of the module's output {number}.")
        yield best, each.gradient
        del ours[best]


def _glance(values: HostArray) -> tuple[Shape, bytes]:
    return values.shape, values.flat[:: values.size // 16 | 1].astype(float).tobytes()


def _reads(wiring: Wiring, name: str) -> int:
    """The older exporter keeps the name of a parameter that it has merged, on an Identity."""
    readers = (node for node in wiring.readers.get(name, ()) if Trait.READS_SHAPE not in traits_of(node))
    return sum(_reads(wiring, n.outputs[0]) if n.op == "Identity" else n.reads.count(name) for n in readers)


def _equal_ones(parameters: Mapping[str, Recorded]) -> list[list[str]]:
    alike: dict[object, list[list[str]]] = defaultdict(list)
    for key, each in parameters.items():
        groups = alike[_glance(each.values)]
        if group := next((g for g in groups if np.array_equal(parameters[g[0]].values, each.values)), None):
            group.append(key)
        else:
            groups.append([key])
    return [group for groups in alike.values() for group in groups]


def _parameters(
    parameters: Mapping[str, Recorded], constant: Mapping[str, HostArray], wiring: Wiring
) -> Iterator[tuple[list[str], str, HostArray]]:
    """Their names in the module, and the name and gradient of their tensor. Equal ones may have become one."""
    stored = defaultdict(list)
    for name in (name for name in constant if wiring.graph.stored(name) is not None):
        stored[_glance(constant[name])].append(name)
    for group in _equal_ones(parameters):
        values = parameters[group[0]].values
        named = [key for key in group if key in constant and np.array_equal(constant[key], values)]
        own = [key for key in named if _reads(wiring, key) == parameters[key].uses]
        yield from (([key], key, parameters[key].gradient) for key in own)
        forms = [(values, False), *[(values.T, True)] * (values.ndim == 2)]
        found = {n: turned for x, turned in forms for n in stored[_glance(x)] if np.array_equal(constant[n], x)}
        # Zeros and ones may be anything, and a symmetric matrix may be transposed or not.
        is_telling = np.ptp(values) > 0 and not (values.ndim == 2 and np.array_equal(values, values.T))
        if len(found) != 1 or (name := next(iter(found))) in own or not (is_telling or name in named):
            continue
        if _reads(wiring, name) == sum(parameters[key].uses for key in group):
            total = np.sum([parameters[key].gradient for key in group], axis=0)
            yield group, name, np.asarray(total.T if found[name] and name not in named else total)


def _inner(module: ModuleGradients, ours: dict[str, HostArray]) -> Iterator[tuple[str, HostArray]]:
    """Of several tensors with the same values, the first has the gradient of them all."""
    alike: dict[Shape, dict[str, HostArray]] = defaultdict(dict)
    for name, values in ours.items():
        alike[values.shape][name] = some_of(values)
    for each in module.inner.values():
        scores = {name: _likeness(some, each.values) for name, some in alike[each.gradient.shape].items()}
        if scores and scores[best := max(scores, key=scores.__getitem__)] >= 0 and np.ptp(each.values) > 0:
            yield best, each.gradient
