"""A model that carries a state and takes no tokens, such as one for streaming audio."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.checks.decoding.loop import Runner, kept
from nodewise.engine.checks.plan import Plan
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Sample
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.wording import counted, listed
from nodewise.engine.runtimes.protocol import Crash


def with_zero_state(model: Model, states: Mapping[str, str], given: Sequence[Sample]) -> list[Sample]:
    """A free axis takes the size that another input gives it, and else the batch size."""
    ports, first = {port.name: port for port in model.graph.inputs}, given[0]
    sizes = {a: b for name, x in first.items() for a, b in zip(ports[name].shape or (), np.shape(x), strict=False)}
    batch = next((len(x) for x in first.values() if np.ndim(x) > 1), 1)
    shapes = {
        name: [size if isinstance(size, int) else sizes.get(size, batch) if size != "?" else batch for size in shape]
        for name in states
        if (shape := ports[name].shape) is not None
    }
    return [{name: np.zeros(shape, ports[name].dtype) for name, shape in shapes.items()} | sample for sample in given]


def as_a_stream(plan: Plan, states: Mapping[str, str], steps: int | None, default: int, run: Runner) -> Plan:
    """The samples are chunks in their order, and start again if they run out. Each gets the last one's state."""
    chunks = plan.trials[:1] if plan.is_generated else plan.trials
    count = 1 + (steps if steps is not None else len(chunks) - 1 or default)
    sources = {target: name for name, target in plan.feeding.inputs.items()} if plan.feeding else {}
    trials, state = list(plan.trials[1:] if plan.is_generated else ()), Sample()
    for number in range(max(count, len(chunks))):
        chunk = chunks[number % len(chunks)]
        theirs = {sources[name]: x.astype(chunk.original[sources[name]].dtype) for name, x in state.items() if sources}
        recording = chunk.recording if number < len(chunks) else None
        trial = replace(
            chunk, sample=chunk.sample | state, original=chunk.original | theirs, recording=recording, step=number
        )
        trials.append(trial)
        try:
            outputs = kept(run(trial.sample))
        except (Crash, InputError, Unsupported):
            break
        state = {name: outputs[output] for name, output in states.items()}
    remark(
        f"It ran for {counted(number, 'more step', 'more steps')}, with {listed(list(states))} from the step before."
    )
    return replace(plan, trials=trials)
