"""Whether a check runs its model in a loop, and which."""

from functools import partial

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.decoding.loop import Runner
from nodewise.engine.checks.decoding.plan import plan_decoding
from nodewise.engine.checks.decoding.streaming import as_a_stream, with_zero_state
from nodewise.engine.checks.plan import Plan, make_plan
from nodewise.engine.deployment import Deployment
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.decoder import Decoder
from nodewise.engine.feeds.prompts import read_partly
from nodewise.engine.feeds.state import state_pairs
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.module_recording import read_recording
from nodewise.engine.formats.tensors import holds_test_data
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import Sample
from nodewise.engine.report.remarks import collected_remarks, remark
from nodewise.engine.request import STEPS, Request
from nodewise.engine.runtimes.protocol import Crash, Runtime


def _runner(runtime: Runtime | None, deployment: Deployment, device: Device, model: Model, is_tested: bool) -> Runner:
    """With no runtime, or one that refuses the model, the engine runs it. The trials then find out why."""
    if runtime and (proto := runtime.accepted(model).proto):
        try:
            session = runtime.open_as_deployed(proto, deployment if is_tested else Deployment(precision="float32"))
            return lambda sample: session.run(sample)
        except Crash:
            pass
    return lambda sample: run_model(model, sample, device)


def plan_of(model: Model, request: Request, device: Device, runtime: Runtime | None) -> Plan:
    """A decoder is run through its cache unless the user has given that, or shapes. Another state only if they ask."""
    options, asked = request.options, request.options.decoding
    states = state_pairs(model, asked.states) if model.proto else {}
    decoder, opener = Decoder.of(model, states), partial(_runner, runtime, options.deployment, device)
    is_fixed = options.shapes or options.outputs or (request.against and read_recording(request.against))
    if decoder and not is_fixed and (request.inputs or asked or not holds_test_data(request.model)):
        with collected_remarks() as remarks:
            given = _given(model, request)
            is_whole = given is None or any(states.keys() <= sample.keys() for sample in given)
            plan = None if given is None or is_whole else plan_decoding(decoder, request, given, device, opener)
        if plan:
            remark(*remarks)
            return plan
    if not asked:
        return make_plan(model, request, device)
    if decoder:
        raise InputError("wrong_options", "Decoding builds the cache itself. Give no cache, shapes, outputs or module.")
    if asked.prompt is not None or not states:
        lack = "takes no tokens, or gives no logits" if states else "has no input that is named like one of its outputs"
        advice = "Pair them with --state INPUT=OUTPUT." * (not states)
        raise InputError(
            "wrong_options", f"{model.name} is not known as a decoder with a cache: it {lack}. {advice}".strip()
        )
    samples: list[Sample] | None = (
        with_zero_state(model, states, read_partly(model, request.inputs)) if request.inputs else None
    )
    return as_a_stream(make_plan(model, request, device, samples), states, asked.steps, STEPS, opener(model, True))


def _given(model: Model, request: Request) -> list[Sample] | None:
    """None if the files are for the ordinary way to read, or to refuse."""
    try:
        return read_partly(model, request.inputs)
    except InputError:
        if request.options.decoding:
            raise
        return None
