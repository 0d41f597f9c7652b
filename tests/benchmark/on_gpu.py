"""The benchmark's measurements inside one process on a GPU."""

import statistics
import time

import numpy as np

from nodewise.engine.checks.observe import observe
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.subject import Subject
from nodewise.engine.request import Source
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.trace import Tracer


def _warm_seconds(work, repeats=9):
    """`work` waits for the device before it returns."""
    times = []
    for _ in range(repeats + 2):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


def observation_seconds(device, model, inputs, repeats=9):
    """The trace, the local check and the drift."""
    subject, sample = Subject.of(load_model(Source.local(model))), dict(np.load(inputs))
    tracer = Tracer(subject.proto, subject.graph, device, OnnxRuntime.beside(device))

    def work():
        seen, _ = observe(subject, tracer, sample, device, lambda: None, lambda: lambda _: None)
        assert {judgement.status for judgement in seen.judgements.values()} == {"ok"}

    return _warm_seconds(work, repeats)


def bandwidths(xp, count=1 << 27, launches=20):
    """Bytes a second that the comparison kernel reads, and that a copy reads and writes."""
    want = xp.linspace(1.0, 2.0, count)
    got, bound, copy = want.astype(xp.float32), want * 1e-7, xp.empty_like(want)

    def compare():
        reducer = reducer_for(xp)
        assert not any(read().off for read in [reducer.excess(got, want, bound) for _ in range(launches)])

    def duplicate():
        for _ in range(launches):
            xp.copyto(copy, want)
        copy[0].item()

    moved = got.nbytes + want.nbytes + bound.nbytes, 2 * want.nbytes
    return [launches * size / _warm_seconds(work) for size, work in zip(moved, (compare, duplicate), strict=True)]
