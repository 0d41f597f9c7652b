"""From the user's files to the runs that a verification makes."""

from dataclasses import dataclass, replace

from engine.batches import batch_size, fixed_batch, piece, read_batches, rows_of
from engine.device import Device
from engine.errors import InputError
from engine.formats.model import Model, load_model
from engine.formats.onnx_file import read_graph
from engine.outputs import with_outputs
from engine.request import Request
from engine.samples import Sample, generate_sample
from engine.verify.against.edges import pair_by_name, unpaired
from engine.verify.against.feeding import Feeding
from engine.verify.recorded import Recording, read_recording


@dataclass(frozen=True)
class Trial:
    sample: Sample  # For the user's model.
    original: Sample  # The same data, for the model that it is checked against.
    rows: slice  # Of the batch that the user gave.
    batch: int | None


@dataclass(frozen=True)
class Plan:
    model: Model
    trials: list[Trial]
    feeding: Feeding | None = None


def make_plan(model: Model, request: Request, device: Device, remarks: list[str]) -> Plan:
    if request.inputs and request.options.shapes:
        raise InputError("wrong_options", "Shapes are for generated inputs. Give shapes or input files, not both.")
    plan = _against(model, request, device, remarks) if request.against else _alone(model, request, remarks)
    if any(trial.rows != slice(None) and trial.rows.start for trial in plan.trials):
        remarks.append(f"{model.name} does not take the whole batch at once, so it ran piece by piece.")
    if len(plan.trials) > 1:
        remarks.append(f"Each node shows its worst of {len(plan.trials)} runs.")
    return plan


def _alone(model: Model, request: Request, remarks: list[str]) -> Plan:
    graph = model.graph
    samples = (
        read_batches(model, request.inputs, remarks)
        if request.inputs
        else [generate_sample(model, request.options, remarks)]
    )
    trials = []
    for sample in samples:
        count = batch_size(graph, sample)
        for rows in rows_of(count, fixed_batch(graph)):
            part = sample if rows == slice(None) else piece(graph, sample, rows)
            trials.append(Trial(part, part, rows, count))
    return Plan(model, trials)


def _trimmed(original: Model, derived: Model, request: Request) -> Model:
    """When the user picks outputs, the original is cut down to their partners."""
    if not request.options.outputs or derived.proto is None:
        return original
    graph = original.graph
    partners = pair_by_name(graph, [*graph.outputs, *graph.producers], derived.graph.outputs, derived.proto)
    if lone := unpaired(derived.graph.outputs, partners):
        raise InputError("unknown_tensor", f'{original.name} has no tensor that is named like "{lone[0]}".')
    return with_outputs(original, [name for name in partners if name in graph.producers])


def _against(model: Model, request: Request, device: Device, remarks: list[str]) -> Plan:
    assert request.against is not None
    if model.proto is None:
        raise InputError(
            "wrong_options", f"{model.name} is a CNTK model. Give the ONNX model first, and check it against that."
        )
    original = _trimmed(load_model(request.against), model, request)
    remarks += original.graph.remarks
    feeding = Feeding(original, model, device)
    samples = (
        feeding.read(request.inputs, remarks)
        if request.inputs
        else [generate_sample(original, request.options, remarks)]
    )
    pieces = [feeding.pieces(sample) for sample in samples]
    if None in pieces:
        proto = feeding.relaxed()
        model = replace(model, proto=proto, graph=read_graph(proto, model.name))
        remarks.append(
            f"The batch could not be split for {original.name}, so the batch size of {model.name} was relaxed."
        )
    trials = []
    for sample, parts in zip(samples, pieces, strict=True):
        for rows in parts or [slice(None)]:
            part = sample if rows == slice(None) else piece(original.graph, sample, rows)
            trials.append(
                Trial(feeding.feeds(part, model.graph.inputs, remarks), part, rows, batch_size(original.graph, sample))
            )
    return Plan(model, trials, feeding)


def recordings(plan: Plan, request: Request) -> list[Recording | None]:
    """The part of the recorded tensors that belongs to each trial."""
    if request.expected is None:
        return [None] * len(plan.trials)
    whole = read_recording(plan.model, request.expected)
    samples = sum(not trial.rows.start for trial in plan.trials)
    if samples > 1 or (plan.trials[0].sample and not request.inputs):
        given = f"{samples} samples were" if request.inputs else "no inputs were"
        raise InputError("wrong_options", f"{whole.file} belongs to one sample of inputs, but {given} given.")
    return [
        replace(whole, tensors={n: a[t.rows] if a.shape[:1] == (t.batch,) else a for n, a in whole.tensors.items()})
        for t in plan.trials
    ]
