"""What each lossy region costs the outputs.

A region's own noise says little of that, since some places amplify it and others damp it. With every region's error
added at its place, the original gives what the derived model gives. It runs once more for each region, without that
error. That takes many runs, so the runtime does them.
"""

import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nodewise.engine.arrays.device import on_host
from nodewise.engine.checks.original.loss import Lossy, error_of, finite_range
from nodewise.engine.deployment import Deployment
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import is_numbers
from nodewise.engine.ops.traits import draws
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.runtimes.protocol import Crash, Runtime

MOST_REGIONS = 256  # Of the noisiest.


def _error_input(name: str) -> str:
    return f"{name} (error)"


def _with_error_inputs(original: onnx.ModelProto, types: dict[str, np.dtype], matching: Matching) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    for node in list(proto.graph.node):
        for place, name in enumerate(node.output):
            if name in types:
                node.output[place] = exact = f"{name} (exact)"
                steps = [("Add", _error_input(name))]
                for op, limit in zip(("Max", "Min"), finite_range(matching, name) or (), strict=False):
                    proto.graph.initializer.append(
                        numpy_helper.from_array(np.array(limit, types[name]), f"{name} ({op})")
                    )
                    steps.append((op, f"{name} ({op})"))
                chain = [exact, *(f"{name} (after {op})" for op, _ in steps[:-1]), name]
                for (op, operand), (read, made) in zip(steps, itertools.pairwise(chain), strict=True):
                    proto.graph.node.append(helper.make_node(op, [read, operand], [made], read))
                code = helper.np_dtype_to_tensor_dtype(types[name])
                proto.graph.input.append(helper.make_tensor_value_info(_error_input(name), code, None))
    return proto


def _noise(got: object, right: object) -> float:
    """As a share of the signal's power."""
    if not (isinstance(got, np.ndarray) and isinstance(right, np.ndarray) and is_numbers(right)):
        return 0.0
    if got.shape != right.shape or not is_float(right.dtype):
        return 0.0
    with np.errstate(all="ignore"):
        a, b = (values.astype(np.float64)[np.isfinite(right)] for values in (got, right))
        noise, signal = np.square(a - b).sum(), np.square(b).sum()
    return 0.0 if not signal else float(noise / signal) if math.isfinite(noise) else 1.0


def by_effect(losses: list[Lossy], matching: Matching, original: onnx.ModelProto, runtime: Runtime) -> list[Lossy]:
    """The same regions, each with its effect and the largest first. They come back as they are if it cannot be done."""
    pair = matching.pair
    made = {name for node in original.graph.node for name in node.output}
    chosen = [loss.tensor for loss in losses[:MOST_REGIONS]]
    types = {name: dtype for name in chosen if (dtype := matching.matches[name].dtype or _type_of(matching, name))}
    if pair.derived.trace.segments > 1:  # The errors would not fit in memory.
        return losses
    if any(map(draws, pair.original.nodes)) or not all(name in made or name in pair.feeds for name in types):
        return losses
    inner = {name: dtype for name, dtype in types.items() if name in made}
    errors = {name: on_host(error_of(matching, name)).astype(dtype) for name, dtype in types.items()}
    quiet: dict[str, HostArray] = {**pair.feeds, **{_error_input(n): np.zeros((), t) for n, t in inner.items()}}
    keys = {name: _error_input(name) if name in inner else name for name in types}
    noisy = quiet | {keys[name]: quiet[keys[name]] + errors.pop(name) for name in types}
    effects = {}
    with contextlib.suppress(Crash):
        session = runtime.open_as_deployed(_with_error_inputs(original, inner, matching), Deployment("none"))
        right = session.run(quiet)

        def noise_with(feeds: dict[str, HostArray]) -> float:
            return max((_noise(got, right[output]) for output, got in session.run(feeds).items()), default=0.0)

        whole = noise_with(noisy)
        for name, key in keys.items() if whole else ():
            effects[name] = max(1 - noise_with(noisy | {key: quiet[key]}) / whole, 0.0)
    if len(effects) < len(types) or not any(effects.values()):
        return losses
    measured = [replace(loss, effect=effects.get(loss.tensor, 0.0)) for loss in losses]
    return sorted(measured, key=lambda loss: loss.effect or 0.0, reverse=True)


def _type_of(matching: Matching, name: str) -> np.dtype | None:
    want = matching.replay.value(name)
    return want.dtype if want and is_float(want.dtype) else None
