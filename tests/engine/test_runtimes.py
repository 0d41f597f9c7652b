"""onnxruntime in a host, providers that compile, and a runtime that is added as one folder."""

import io
import sys
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest

from nodewise.engine import runtimes
from nodewise.engine.deployment import Deployment, Target
from nodewise.engine.errors import InputError
from nodewise.engine.runtimes.choosing import runtime_for
from nodewise.engine.runtimes.hosted.host import receive, send
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.onnxruntime.session import HostedOnnxSession
from nodewise.engine.runtimes.protocol import CPU_PROVIDER, Arithmetic, Crash
from tests.benchmark.models import deep
from tests.support.faulty_runtime import FaultyRuntime
from tests.support.models import CPU, ROOT, TINY, TINY_INPUTS, blamed, noise, outcome_of, parse, report_on, write_case
from tests.support.traces import plant

DIV_MUL = "(int64[3] a, int64[3] b) => (y) { [div] q = Div (one, a)  [mul] p = Mul (q, b)  y = Neg (p) }"


@pytest.fixture(scope="module")
def hosted():
    return runtime_for(Target(python=sys.executable), Deployment(), CPU)


def test_a_host_gives_the_report_that_this_process_does(hosted, tmp_path):
    model = deep(tmp_path / "heavy.onnx", 1, width=1024)  # Its weights lie outside the loaded model.
    here, there = (report_on(model, model.with_suffix(".npz"), runtime=runtime) for runtime in (None, hosted))
    assert (there.verdict, there) == ("pass", here)


def test_narrow_types_strings_and_sequences_cross_to_a_host(hosted, tmp_path):
    text = """(bfloat16[2, 4] x) => (y, z, words) { a = Transpose (x)  y = Cast <to = 1> (a)
        items = SequenceConstruct (y, y)  z = ConcatFromSequence <axis = 0> (items)
        whole = Cast <to = 7> (y)  words = Cast <to = 8> (whole) }"""
    case = write_case(tmp_path, parse(text), x=noise(2, 4).astype(ml_dtypes.bfloat16).astype(np.float32))
    assert report_on(*case, runtime=hosted).verdict == "pass"


def test_values_cross_the_pipe_unchanged():
    values = [np.zeros((0, 3)), np.float32(2), noise(3, 2).T, np.array([["größe\n"]], object), [{3: 0.5}], None]
    send(pipe := io.BytesIO(), values)
    np.testing.assert_equal(receive(io.BytesIO(pipe.getvalue())), values)
    with pytest.raises(EOFError):
        receive(io.BytesIO(pipe.getvalue()[:-1]))


def test_a_host_names_the_pass_and_its_reproduction_fails_under_that_interpreter(hosted, tmp_path):
    case = write_case(tmp_path, parse(DIV_MUL, one=np.array(1)), a=np.array([2, 3, 1]), b=np.array([10, 9, 8]))
    outcome = outcome_of(*case, runtime=hosted)
    assert [finding.optimizers for finding in outcome.report.findings] == [["DivMulFusion"]]
    assert len(outcome.bundle.write(tmp_path / "out")) == 1


def test_a_host_that_dies_is_a_crash_at_its_node_and_starts_again(hosted, tmp_path):
    proto = parse('(float[2, 0] x) => (y) { a = Neg (x)  [dies] y = Einsum <equation = "ij,kj->ik"> (a, a) }')
    report = report_on(*write_case(tmp_path, proto, x=noise(2, 0)), runtime=hosted)
    assert (blamed(report), "was ended by SIG" in report.findings[0].message) == ([("crash", ["dies"])], True)
    assert report_on(TINY, TINY_INPUTS, runtime=hosted).verdict == "pass"


def test_a_version_that_logs_no_passes_says_so_and_still_finds_the_cure(hosted, tmp_path):
    class Silent(OnnxRuntime):
        def _log_of(self, model, deployment):
            return ""

    case = write_case(tmp_path, parse(DIV_MUL, one=np.array(1)), a=np.array([2, 3, 1]), b=np.array([10, 9, 8]))
    report = report_on(*case, runtime=Silent(host=hosted.host))
    assert report.findings[0].optimizers == ["DivMulFusion"]
    assert any("does not tell which optimiser passes" in limit.message for limit in report.coverage)


def test_a_version_that_cannot_save_its_graph_says_so_and_is_still_checked(tmp_path):
    class Unsaving(OnnxRuntime):
        def open_as_deployed(self, model, deployment, saving=None):
            if saving:
                raise Crash("Unable to serialize model")
            return super().open_as_deployed(model, deployment)

    healthy = report_on(TINY, TINY_INPUTS, runtime=Unsaving())
    assert healthy.verdict == "pass"
    assert any("cannot save its optimised graph" in limit.message for limit in healthy.coverage)
    case = write_case(tmp_path, parse(DIV_MUL, one=np.array(1)), a=np.array([2, 3, 1]), b=np.array([10, 9, 8]))
    (finding,) = report_on(*case, runtime=Unsaving()).findings
    assert (finding.kind, {"div", "mul"} <= set(finding.nodes), finding.optimizers) == (
        "optimizer",
        True,
        ["DivMulFusion"],
    )


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        (Target(python="/no/such/python"), {}, "there is no such program"),
        (Target(python="true"), {}, "true cannot load onnxruntime"),
        (Target(provider="quantum"), {}, "has no provider quantum. It has .*CPUExecutionProvider"),
        (Target(provider="cpu"), {"precision": "float16"}, "computes in the model's own types"),
        (Target("tflite"), {}, "There is no runtime tflite"),
    ],
)
def test_a_runtime_that_is_not_there_is_the_users_error(target, options, words):
    with pytest.raises(InputError, match=words):
        report_on(TINY, TINY_INPUTS, target=target, **options)


def test_a_providers_options_tell_its_precision_and_are_left_out_as_written():
    deployment = Deployment(provider_options={"trt_fp16_enable": "True", "device_id": "1"})
    runtime = OnnxRuntime("TensorrtExecutionProvider", shipped=deployment)
    assert (runtime.arithmetic(deployment).precision, runtime.written_arithmetic.precision) == ("float16", "tf32")
    assert runtime.script(None).settings["provider_options"] == {"device_id": "1"}


def test_the_log_tells_where_nodes_run(hosted):
    """Every node is the CPU's here, though the session is told that it runs on another provider."""

    class Host:
        close = hosted.host.close

        def call(self, number, opening, *arguments):
            return hosted.host.call(number, (opening[0], opening[1] | {"provider": CPU_PROVIDER}), *arguments)

    settings = hosted.script(None).settings | {"provider": "OtherExecutionProvider"}
    session = HostedOnnxSession(Host(), parse("(float[2] x) => (y) { [n] y = Neg (x) }"), settings)
    assert session.provider_of("n") == CPU_PROVIDER


@dataclass(frozen=True)
class Compiling(FaultyRuntime):
    """A provider that compiles every node but the Relus."""

    written_arithmetic = Arithmetic(compiles=True)

    def arithmetic(self, deployment):
        return Arithmetic(compiles=True, precision=deployment.precision or "float32")

    def _noted(self, session, as_deployed, deployment, model):
        session._placed = {node.name: CPU_PROVIDER for node in model.graph.node if node.op_type == "Relu"}
        session.provider_of = lambda node: session._placed.get(node, "NpuExecutionProvider")
        session.shows = lambda graph: HostedOnnxSession.shows(session, graph)
        return session

    def _settings(self, deployment):
        return super()._settings(deployment) | {"provider": CPU_PROVIDER}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    model = deep(tmp_path_factory.mktemp("blocks") / "model.onnx", 3, width=32)
    return model, model.with_suffix(".npz")


def test_a_provider_that_compiles_passes_and_says_what_fell_back(blocks):
    report = report_on(*blocks, runtime=Compiling("NpuExecutionProvider"))
    (fallback,) = (limit for limit in report.coverage if "fell back from NpuExecutionProvider" in limit.message)
    assert (report.verdict, fallback.nodes) == ("pass", ["n2", "n15", "n28"])
    assert [node.provider for node in report.nodes[1:3]] == ["NpuExecutionProvider", CPU_PROVIDER]


@pytest.mark.parametrize(("most_exposed", "most_named"), [(99, 12), (6, 12), (0, 39)])
def test_a_fault_of_fusion_is_found_though_exposing_tensors_cures_it(blocks, most_exposed, most_named):
    def fused_wrongly(model, deployment):
        if len(model.graph.output) - 1 <= most_exposed:
            plant(model, ["n23"])

    runtime = Compiling("NpuExecutionProvider", rewrite_as_deployed=fused_wrongly)
    ((kind, nodes),) = blamed(report_on(*blocks, runtime=runtime))
    assert (kind, "n23" in nodes, len(nodes) <= most_named) == ("optimizer", True, True)


def test_a_fault_in_a_narrow_float_is_cured_by_float32(blocks):
    def wrong_if_narrow(model, deployment):
        plant(model, ["n13"] * (deployment.precision == "float16"), error=0.3)

    runtime = Compiling("NpuExecutionProvider", rewrite_as_deployed=wrong_if_narrow)
    (finding,) = report_on(*blocks, runtime=runtime, precision="float16").findings
    assert ("n13" in finding.nodes, "(here: --precision float32)" in finding.message) == (True, True)


def test_a_runtime_is_one_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(runtimes, "__path__", [*runtimes.__path__, str(ROOT / "examples")])
    report = report_on(TINY, TINY_INPUTS, target=Target("reference"))
    assert (report.verdict, report.environment.runtime.name) == ("pass", "reference")


@pytest.mark.parametrize("most_exposed", [38, 10, 0])
def test_a_crash_that_only_exposing_causes_is_not_the_models(blocks, most_exposed):
    def run(session, feeds, device):
        if len(session.outputs) - 1 >= max(most_exposed, 1):
            raise Crash("Output names mismatch")
        return session.run(feeds, device)

    def wrong(model, deployment):
        plant(model, ["n23"] * (deployment.level == "all"))

    runtime = Compiling("NpuExecutionProvider", run_as_written=run, run_as_deployed=run)
    report = report_on(*blocks, runtime=runtime)
    assert (report.verdict, any("judged together" in limit.message for limit in report.coverage)) == ("pass", True)
    ((kind, nodes),) = blamed(report_on(*blocks, runtime=replace(runtime, rewrite_as_deployed=wrong)))
    assert (kind, "n23" in nodes) == ("optimizer", True)


def test_a_provider_that_needs_constants_folded_is_checked_that_way_and_says_so(blocks):
    def crash(session, feeds, device):
        if "t38" in (value.name for value in session.outputs):
            raise Crash("Output names mismatch")
        return session.run(feeds, device)

    runtime = Compiling("NpuExecutionProvider", run_as_written=crash)
    report = report_on(*blocks, runtime=runtime)
    assert (report.verdict, any("basic optimisations" in limit.message for limit in report.coverage)) == ("pass", True)
    assert blamed(report_on(*blocks, runtime=replace(runtime, run_as_deployed=crash)))[0][0] == "crash"


def test_a_wrong_copy_that_no_node_has_read_is_a_note_and_a_wrong_result_is_not(blocks):
    def miscopied(session, feeds, device):
        return {name: -values if name == "t14" else values for name, values in session.run(feeds).items()}

    report = report_on(*blocks, runtime=Compiling("NpuExecutionProvider", run_as_written=miscopied))
    assert (report.verdict, [(found.severity, found.nodes) for found in report.findings]) == (
        "pass",
        [("note", ["n14"])],
    )
    runtime = Compiling("NpuExecutionProvider", rewrite_as_written=lambda model, _: plant(model, ["n14"]))
    assert blamed(report_on(*blocks, runtime=runtime)) == [("kernel", ["n14"])]
