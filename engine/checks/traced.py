"""Tensors that some other runtime has dumped, in the place of a live runtime."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.checks.plan import Plan, Trial
from nodewise.engine.checks.regions.holding import HALVES
from nodewise.engine.deployment import Deployment, FloatFormat, Target
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.batches import rows_in
from nodewise.engine.feeds.expectations import read_expected
from nodewise.engine.feeds.recording import Recording
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_saving import Inferred, inferred_types
from nodewise.engine.ir.graph import DType, Graph, Sample
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, is_numbers
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import TRACE
from nodewise.engine.report.wording import counted, listed
from nodewise.engine.request import Budget, Request
from nodewise.engine.runtimes.protocol import UNITS, Arithmetic, Crash, Feeds, Saving, Script, Session, ValueInfo

Tensors = dict[str, HostValue]


@dataclass(frozen=True)
class TraceFile:
    """It is its own session, which gives for each trial's sample what the file holds for it."""

    name, version, provider, is_live, folding = TRACE, "", "unknown", False, None
    shortcomings: Sequence[str]
    title: str
    written_arithmetic: Arithmetic
    runs: Sequence[tuple[Sample, Tensors]]
    inputs: Sequence[ValueInfo] = ()
    outputs: Sequence[ValueInfo] = ()

    def run(self, feeds: Feeds, device: Device | None = None) -> dict[str, Array]:
        for sample, tensors in self.runs:  # By identity, since two samples may be equal and their traces not.
            if sample.keys() == feeds.keys() and all(sample[name] is feeds[name] for name in sample):
                return tensors
        raise Crash("A trace holds only the runs that it was made from.")

    def provider_of(self, node: str) -> str | None:
        return None

    def shows(self, graph: Graph) -> set[str]:
        return set()

    def arithmetic(self, deployment: Deployment) -> Arithmetic:
        return self.written_arithmetic

    def accepted(self, model: Model) -> Model:
        return model

    def open_as_written(self, model: onnx.ModelProto, deployment: Deployment | None = None) -> Session:
        return self

    def open_as_deployed(self, model: onnx.ModelProto, deployment: Deployment, saving: Saving | None = None) -> Session:
        return self

    def output_sizes(self, model: onnx.ModelProto, feeds: Feeds) -> dict[str, int]:
        return {}

    def suspect_optimizers(self, model: onnx.ModelProto, deployment: Deployment) -> Iterator[list[str]]:
        return iter(())

    def script(self, deployment: Deployment | None) -> Script:
        return Script(TRACE, {})


def require_traceable(request: Request, model: Model) -> None:
    """Refuses what cannot go with a trace, before any inputs are generated."""
    assert request.trace is not None
    options, file = request.options, request.trace.name
    if model.proto is None:
        problem = f"{model.name} is a CNTK model. Convert it, and give the ONNX model that {file} was made from."
    elif request.against:
        problem = "A trace shows what a runtime does, and an original what the model means. Check each by itself."
    elif options.target != Target() or replace(options.deployment, precision=None) != Deployment():
        problem = f"{file} is judged in place of a runtime, so no option for one applies. Only its precision does."
    elif options.decoding:
        problem = f"{file} holds the runs that it was made from, so no more steps can be decoded."
    elif not request.inputs and any(port.name not in model.graph.constants for port in model.graph.inputs):
        problem = f"Give the inputs from which {file} was made. If it holds them too, give it twice."
    else:
        return
    raise InputError("wrong_options", problem)


def read_trace(request: Request, plan: Plan) -> TraceFile:
    assert request.trace is not None
    model, file, samples = plan.model, request.trace.name, plan.trials[-1].number + 1
    assert model.proto is not None
    recordings = read_expected(model, request.trace, replace(request.options, budget=Budget()))
    if len(recordings) != samples:
        held, given = (counted(count, "sample", "samples") for count in (len(recordings), samples))
        raise InputError("wrong_options", f"{file} holds the tensors of {held}, and the inputs are {given}.")
    for recording in recordings:
        if recording.tensors.keys().isdisjoint(model.graph.producers):
            raise InputError("unknown_tensor", recording.complaint or f"{file} holds nothing that {model.name} makes.")
        if spare := list(recording.unmatched):
            remark(f"{model.name} has no tensor {listed(spare)}, so that part of {file} was not judged.")
    types = inferred_types(model.proto)
    made = {name: found for name, found in types.items() if name in model.graph.producers}
    arithmetic = _arithmetic(recordings, made, request.options.deployment.precision, file)
    runs = [(trial.sample, _tensors(model, recordings[trial.number], trial, types)) for trial in plan.trials]
    return TraceFile((), f"the runtime behind {file}", arithmetic, runs)


def _arithmetic(
    recordings: Sequence[Recording], types: Mapping[str, Inferred], stated: FloatFormat | None, file: str
) -> Arithmetic:
    """A file tells its precision only if all its float32 tensors are narrow. A few say nothing of the others."""
    wide = {name for name, found in types.items() if found.dtype == np.float32}
    stored = [(name, y) for r in recordings for name, y in r.tensors.items() if name in wide and is_numbers(y)]
    narrowed = {name: half for name, values in stored for half in HALVES if values.dtype == HALVES[half]}
    coarsest = max(narrowed.values(), key=UNITS.__getitem__, default=None)
    # An output is widened when it is read, and by many runtimes, so its values have to tell.
    if not stated and coarsest and all(name in narrowed or _fits(y, HALVES[coarsest]) for name, y in stored):
        stated = coarsest
        remark(f"{file} holds float32 tensors as {stated}, so that was taken for its precision.")
    narrowed = {name: half for name, half in narrowed.items() if half != stated}
    if narrowed:
        remark(f"{file} holds {listed(list(narrowed))} in a narrower type, which was allowed for only there.")
    return Arithmetic(compiles=True, precision=stated or "float32", is_dumped=True, narrowed=narrowed)


def _fits(values: Array, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=values.dtype.kind == "f")


def _tensors(model: Model, recording: Recording, trial: Trial, types: Mapping[str, Inferred]) -> Tensors:
    own = {name: rows_in(value, trial.rows, trial.batch) for name, value in recording.tensors.items()}
    for name in own.keys() & trial.sample.keys():
        given = trial.sample[name]
        if is_numbers(given) and is_numbers(own[name]) and not _is_copy(own[name], given):
            problem = f'{recording.file} holds another "{name}" than the inputs do, so it was made from other inputs.'
            raise InputError("wrong_options", problem)
    has_doubles = any(found.dtype == np.float64 for found in types.values() if found.dtype is not None)
    made = model.graph.producers
    return {name: _in_own_type(own[name], types.get(name), has_doubles) for name in own if name in made}


def _is_copy(dumped: Array, given: Array) -> bool:
    with np.errstate(all="ignore"):
        same = (dumped.reshape(-1).astype(given.dtype), given.reshape(-1).astype(dumped.dtype).astype(given.dtype))
    return dumped.size == given.size and np.array_equal(*same, equal_nan=given.dtype.kind == "f")


def _in_own_type(value: HostValue, own: Inferred | None, has_doubles: bool) -> HostValue:
    """A runtime may hold int64 as int32, a Boolean as a byte and a scalar as a vector. JSON has no types at all."""
    if not is_numbers(value):
        return value
    if own is None or own.dtype is None or own.dtype.kind == "O":
        return value.astype(np.float32) if value.dtype == np.float64 and not has_doubles else value
    value = value.reshape(()) if own.shape == [] and value.size == 1 else value
    with np.errstate(all="ignore"):
        cast = value.astype(own.dtype, copy=False)
    return cast if is_float(own.dtype) or np.array_equal(cast, value) else value  # A cast must not mend an integer.
