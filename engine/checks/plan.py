"""From the user's files to the runs that a verification makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.batches import batch_size, fixed_batch, piece, read_batches, rows_in, rows_of
from nodewise.engine.feeds.edges import pair_by_name, unpaired
from nodewise.engine.feeds.expectations import outputs_in_test_data, read_expected
from nodewise.engine.feeds.feeding import Feeding
from nodewise.engine.feeds.generated.trials import Generated, generate
from nodewise.engine.feeds.inputs import require_generable
from nodewise.engine.feeds.module import RecordedModule
from nodewise.engine.feeds.recording import Recording
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.module_recording import Run, read_recording
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.tensors import holds_test_data
from nodewise.engine.ir.graph import HostArray, Sample
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import as_chosen, with_outputs
from nodewise.engine.report.evidence import Evidence
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Limit
from nodewise.engine.request import Budget, Request


@dataclass(frozen=True)
class Trial:
    sample: Sample  # For the user's model.
    original: Sample  # The same data, for the model that it is checked against.
    rows: slice  # Of the batch that the user gave.
    batch: int | None
    number: int = 0  # Of the sample that the rows belong to.
    recording: Recording | None = None
    eager: Run | None = None  # What the PyTorch module did with this sample.
    step: int | None = None  # Of decoding. 0 is the prefill.
    is_paired: bool = True  # It is held to the original, if there is one, and to the budget.
    is_padded: bool = False
    # The outputs as deployed, for a later step. Such steps are checked together, and in full only if one is in doubt.
    delivered: Mapping[str, HostArray] | None = None


@dataclass(frozen=True)
class Plan:
    model: Model
    trials: list[Trial]
    feeding: Feeding | None = None
    is_generated: bool = False
    evidence: Sequence[Evidence] = ()  # What generating the inputs, or decoding, has shown already.
    module: RecordedModule | None = None
    budget: Budget | None = None  # What is left of it for the trials, if decoding has judged a part.


def make_plan(model: Model, request: Request, device: Device, given: list[Sample] | None = None) -> Plan:
    """The samples are read from the request's files, unless they are `given`."""
    if request.inputs and request.options.shapes:
        raise InputError("wrong_options", "Shapes are for generated inputs. Give shapes or input files, not both.")
    if request.against and (recorded := read_recording(request.against)):
        return _against_module(model, request, RecordedModule(*recorded))
    if not (request.inputs or request.options.shapes or request.against) and holds_test_data(request.model):
        request = replace(request, inputs=(request.model,))
        remark(f"No inputs were given, so the test data in {model.name} was used.")
    if not request.inputs:
        require_generable(model)
    plan = (_against if request.against else _alone)(model, request, device, given)
    expected = _expected(plan, request)
    plan = replace(plan, trials=[replace(t, recording=_part(expected[t.number], t)) for t in plan.trials])
    if any(trial.rows != slice(None) and trial.rows.start for trial in plan.trials):
        remark(f"{model.name} does not take the whole batch at once, so it ran piece by piece.")
    if len(plan.trials) > 1:
        remark(f"Each node shows its worst of {len(plan.trials)} runs.")
    return plan


def _alone(model: Model, request: Request, device: Device, given: list[Sample] | None) -> Plan:
    graph = model.graph
    generated = None if request.inputs else generate(model, request.options, device)
    samples = generated.samples if generated else given or read_batches(model, request.inputs, request.options.images)
    trials = []
    for number, sample in enumerate(samples):
        count = batch_size(graph, sample)
        for rows in rows_of(count, fixed_batch(graph)):
            part = sample if rows == slice(None) else piece(graph, sample, rows)
            trials.append(Trial(part, part, rows, count, number))
    return Plan(
        model, trials, None, _invents(generated), [*generated.diagnoses, *generated.limits] if generated else []
    )


def _invents(generated: Generated | None) -> bool:
    return generated is not None and any(generated.samples)


def _trimmed(original: Model, derived: Model, request: Request) -> Model:
    """When the user picks outputs, the original is cut down to their partners."""
    if not request.options.outputs or derived.proto is None:
        return original
    graph = original.graph
    partners = pair_by_name(graph, [*graph.outputs, *graph.producers], derived.graph.outputs, derived.proto)
    if lone := unpaired(derived.graph.outputs, partners):
        raise InputError("unknown_tensor", f'{original.name} has no tensor that is named like "{lone[0]}".')
    return with_outputs(original, [name for name in partners if name in graph.producers])


def _against(model: Model, request: Request, device: Device, given: list[Sample] | None) -> Plan:
    assert request.against is not None
    if model.proto is None:
        raise InputError(
            "wrong_options", f"{model.name} is a CNTK model. Give the ONNX model first, and check it against that."
        )
    original = as_chosen(_trimmed(load_model(request.against), model, request), (), request.options.no_time_axis)
    remark(*original.graph.remarks)
    pairs = Feeding(original, model, device).inputs
    aliases = {name: port.name for port in model.graph.inputs for name in pairs if pairs[name] == port.name}
    original = replace(original, aliases=aliases, preprocessor=original.preprocessor or model.preprocessor)
    feeding = Feeding(original, model, device)
    generated = None if request.inputs else generate(original, request.options, device, feeding.narrower_shapes())
    samples = (
        generated.samples
        if generated
        else given or read_batches(feeding.original, request.inputs, request.options.images)
    )
    pieces = [feeding.pieces(sample) for sample in samples]
    if None in pieces:
        proto = feeding.relaxed()
        model = replace(model, proto=proto, graph=read_graph(proto, model.name))
        remark(f"The batch could not be split for {original.name}, so the batch size of {model.name} was relaxed.")
    trials = []
    for number, (sample, parts) in enumerate(zip(samples, pieces, strict=True)):
        for rows in parts or [slice(None)]:
            part = feeding.with_defaults(sample if rows == slice(None) else piece(original.graph, sample, rows))
            feeds = feeding.feeds(part, model.graph.inputs)
            trials.append(Trial(feeds, part, rows, batch_size(original.graph, sample), number))
    limits = [replace(limit, nodes=[]) for limit in generated.limits] if generated else []  # Its nodes are not ours.
    return Plan(model, trials, feeding, _invents(generated), limits)


def _against_module(model: Model, request: Request, module: RecordedModule) -> Plan:
    if request.inputs or model.proto is None:
        raise InputError("wrong_options", "A module's recording is for an ONNX model, and brings its own inputs.")
    remark(*module.recording.remarks)
    trials = []
    for number, run in enumerate(module.recording.runs):
        sample = module.sample(model, run)
        trials.append(Trial(sample, sample, slice(None), None, number, eager=run))
    if changes := [run.change for run in module.recording.runs if run.change]:
        remark(f"The module and the model also ran with {', and with '.join(changes)}.")
    plan = Plan(model, trials, evidence=[Limit("shapes", [], why) for why in module.recording.untried], module=module)
    return with_recordings(plan, request)


def with_recordings(plan: Plan, request: Request) -> Plan:
    """For a plan with trials of its own making. The recordings belong to those that the user's samples began."""
    own = [t for t in plan.trials if not (t.step or t.is_padded or (t.eager and t.eager.change))]
    numbered = [replace(trial, number=number) for number, trial in enumerate(own)]
    found = _expected(replace(plan, trials=numbered), request)
    recordings = {id(trial): recording for trial, recording in zip(own, found, strict=True)}
    return replace(plan, trials=[replace(trial, recording=recordings.get(id(trial))) for trial in plan.trials])


def _expected(plan: Plan, request: Request) -> list[Recording | None]:
    samples = plan.trials[-1].number + 1
    if request.expected is None:
        if plan.feeding and plan.feeding.original.graph.lengths and any(map(holds_test_data, request.inputs)):
            remark("The outputs in the test data were not compared: the two models may lay sequences out apart.")
            return [None] * samples
        return outputs_in_test_data(plan.model, request.inputs, samples, request.options)
    found = read_expected(plan.model, request.expected, request.options)
    if plan.is_generated or len(found) != samples:
        given = (
            "no inputs were" if plan.is_generated else "one sample was" if samples == 1 else f"{samples} samples were"
        )
        held = "one sample" if len(found) == 1 else f"{len(found)} samples"
        raise InputError("wrong_options", f"{request.expected.name} belongs to {held} of inputs, but {given} given.")
    return list(found)


def _part(whole: Recording | None, trial: Trial) -> Recording | None:
    """The rows of the recorded tensors that belong to this trial."""
    if whole is None:
        return None
    tensors, unmatched = (
        {name: rows_in(value, trial.rows, trial.batch) for name, value in arrays.items()}
        for arrays in (whole.tensors, whole.unmatched)
    )
    return replace(whole, tensors=tensors, unmatched=unmatched)
