"""An export is held to its PyTorch module, and a fault is put down to the module and the line."""

import copy
import inspect
import io
import random
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import nodewise

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def exported(module, *inputs, dynamo=False, is_free=True, **options):
    names = [f"x{number}" for number in range(len(inputs))]
    options |= {"input_names": names, "dynamic_axes": {name: {0: "batch"} for name in names} if is_free else None}
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module, inputs, verbose=False, **options).model_proto
        torch.onnx.export(module, inputs, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def nameless(proto):
    proto = copy.deepcopy(proto)
    for number, node in enumerate(proto.graph.node):
        node.name = f"n{number}"
        node.ClearField("metadata_props")
    return proto


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def blamed(report):
    return [finding.source.module for finding in errors(report)]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def is_exporting():
    return torch.onnx.is_in_onnx_export() or torch.compiler.is_exporting()


class Block(nn.Module):
    """It has a folded normalisation, a module that is called twice, and operations in place."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.relu, self.fault = nn.ReLU(inplace=True), None
        for tensor in (self.norm.weight.data, self.norm.bias.data, self.norm.running_mean):
            tensor.normal_()

    def forward(self, x):
        y = self.relu(self.norm(self.conv(x)))
        if self.fault == "branch" and is_exporting():
            y = y * 1.01
        if self.fault == "eager" and not is_exporting():
            y = y.clamp(max=1)
        if self.fault == "size":
            y = y.reshape(int(y.shape[0]), 4, -1).cumsum(2).reshape(y.shape)
        if self.fault == "number":
            y = y.reshape(3, 4, 6, 6)
        if self.fault == "count":
            y = y / int(y.shape[0])
        if self.fault == "value":
            y = y * float(x.abs().max())
        y += x
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.drop = nn.Sequential(Block(), Block(), Block()), nn.Dropout()
        self.heads = nn.ModuleDict({"twice": nn.Linear(4, 4), "last": nn.Linear(4, 9)})
        self.eval()

    def forward(self, x):
        features = self.drop(self.blocks(x).mean((2, 3)))
        return {"scores": self.heads["last"](self.heads["twice"](self.heads["twice"](features))), "more": (features,)}


X = torch.randn(3, 4, 6, 6, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def healthy():
    forms = {"torchscript": exported(Net(), X), "dynamo": exported(Net(), X, dynamo=True)}
    return forms | {"nameless": nameless(forms["torchscript"])}


FORMS = pytest.mark.parametrize("form", ["torchscript", "dynamo", "nameless"])


@FORMS
def test_a_faithful_export_passes_at_another_batch_size_too(healthy, form):
    report = nodewise.check(healthy[form], (X,), against=Net())
    assert (report.verdict, report.findings, report.against.format) == ("pass", [], "pytorch")
    assert all(output.against.snr_db > 100 for output in report.outputs)
    assert any("batch at 7" in remark for remark in report.remarks)
    assert {name.source: bool(name.target) for name in report.names}["blocks.1.relu (call 2)"]


@FORMS
@pytest.mark.parametrize(
    "weights",
    [
        ["blocks.1.conv.weight"],
        ["blocks.1.norm.bias"],
        ["heads.twice.weight"],
        ["blocks.0.conv.weight", "heads.last.bias"],
    ],
    ids=str,
)
def test_each_weight_that_is_one_percent_off_is_named_by_its_module(healthy, form, weights):
    module = Net()
    for name in weights:
        module.get_parameter(name).data *= 1.01
    report = nodewise.check(healthy[form], (X,), against=module)
    assert blamed(report) == [name.rpartition(".")[0] for name in weights]
    assert all("other weights" in finding.message for finding in errors(report))


def test_a_fault_far_beyond_the_signal_does_not_hide_the_next(healthy):
    module = Net()
    module.blocks[0].conv.weight.data.normal_()
    module.blocks[2].conv.weight.data *= 1.01
    assert blamed(nodewise.check(healthy["torchscript"], (X,), against=module)) == ["blocks.0.conv", "blocks.2.conv"]


def test_a_module_with_other_weights_throughout_is_one_finding(healthy):
    module = Net()
    for weight in module.parameters():
        weight.data *= 1.1
    (finding,) = errors(nodewise.check(healthy["torchscript"], (X,), against=module))
    assert "more places" in finding.message


def faulty(fault):
    module = Net()
    module.blocks[1].fault = fault
    return module


@EXPORTERS
def test_a_branch_that_is_taken_only_in_export_is_named_by_its_line(dynamo):
    (finding,) = errors(nodewise.check(exported(faulty("branch"), X, dynamo=dynamo), (X,), against=faulty("branch")))
    line = line_of(Block.forward, "y * 1.01" if dynamo else '"branch"')
    assert (finding.source.module, finding.source.file, finding.source.line) == ("blocks.1", __file__, line)
    assert "a branch differs in export" in finding.message


def test_a_step_that_the_export_lacks_is_put_on_the_module_that_takes_it():
    (finding,) = errors(nodewise.check(exported(faulty("eager"), X), (X,), against=faulty("eager")))
    assert (finding.source.module, finding.source.line) == ("blocks.1", line_of(Block.forward, '"eager"'))


@pytest.mark.parametrize(("fault", "kind"), [("size", "model"), ("number", "model"), ("count", "conversion")])
def test_a_size_that_tracing_baked_in_is_found_from_one_sample(fault, kind):
    (finding,) = errors(nodewise.check(exported(faulty(fault), X), (X,), against=faulty(fault)))
    assert (finding.kind, finding.source.module, "baked" in finding.message) == (kind, "blocks.1", True)


def test_a_python_value_that_tracing_baked_in_is_named_by_its_line():
    (finding,) = errors(nodewise.check(exported(faulty("value"), X), (2 * X,), against=faulty("value")))
    assert (finding.source.module, finding.source.line) == ("blocks.1", line_of(Block.forward, "float(x"))


def test_an_export_in_training_mode_is_one_finding_that_says_so():
    proto = exported(Net().train(), X, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    report = nodewise.check(proto, (X,), against=Net())
    assert ["training mode" in finding.message for finding in errors(report)] == [True]


class Counting(Net):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        self.blocks[0].norm.num_batches_tracked += 1
        torch.rand(1), random.random(), np.random.rand()
        return super().forward(x.mul_(1))


def test_the_module_its_inputs_and_the_random_state_are_left_as_they_were(healthy):
    def state():
        hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in module.modules()]
        tensors = [t.tolist() for t in (*module.state_dict().values(), torch.get_rng_state(), np.random.get_state()[1])]
        return hooks, tensors, [each.training for each in module.modules()], random.getstate(), X._version

    module = Counting().train()
    module.drop.eval()
    before = state()
    report = nodewise.check(healthy["torchscript"], X, against=module)
    assert (report.verdict, state(), hasattr(module, "calls")) == ("pass", before, False)
    assert any("training mode" in remark for remark in report.remarks)


class Encoder(nn.Module):
    """Its layers have a fused fast path, and it takes keywords, one of which it does not use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(50, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
        self.eval()

    def forward(self, ids, unused=None, padding=None, scale=1.0):
        return self.encoder(self.words(ids) * scale, src_key_padding_mask=padding).argmax(-1)


TOKENS = {"padding": torch.arange(5) >= torch.tensor([[5], [3]]), "ids": torch.arange(10).reshape(2, 5)}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "encoder.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Encoder(), (TOKENS["ids"], None, TOKENS["padding"]), path, dynamo=False)
    return path


def test_keywords_and_fused_layers_pass_and_an_argmax_hides_no_fault(encoder):
    inputs, module = TOKENS | {"unused": torch.ones(7)}, Encoder()
    nodewise.testing.assert_verified(encoder, inputs, against=module)
    module.encoder.layers[1].self_attn.out_proj.weight.data *= 1.01
    report = nodewise.check(encoder, inputs, against=module)
    assert (blamed(report), "out_proj.weight" in str(report)) == (["encoder.layers.1.self_attn"], True)


def test_a_row_that_no_input_reads_is_held_to_the_module(encoder):
    module = Encoder()
    module.words.weight.data[40] *= 1.01
    assert blamed(nodewise.check(encoder, TOKENS, against=module)) == ["words"]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_half_precision_module_passes_and_a_fault_in_it_does_not(healthy, half):
    module = Net().to(half)
    assert nodewise.check(healthy["torchscript"], (X.numpy(),), against=module).verdict == "pass"
    module.blocks[1].conv.weight.data *= 1 + 100 * torch.finfo(half).eps
    assert blamed(nodewise.check(healthy["torchscript"], (X.numpy(),), against=module)) == ["blocks.1.conv"]


def test_a_quantised_export_needs_a_budget(healthy, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(copy.deepcopy(healthy["torchscript"]), path := tmp_path / "int8.onnx", reduce_range=True)
    verdicts = [nodewise.check(path, (X,), against=Net(), min_snr=budget).verdict for budget in (None, 10, 80)]
    assert verdicts == ["incomplete", "pass", "fail"]


def test_outputs_in_the_wrong_order_fail():
    class Pair(nn.Module):
        def forward(self, x):
            return (x.sin(), x.cos())[:: -1 if is_exporting() else 1]

    assert nodewise.check(exported(Pair(), X), (X,), against=Pair()).verdict == "fail"


def test_a_module_that_draws_at_random_is_held_to_the_rest():
    class Noisy(Net):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    proto, module = exported(Noisy(), X), Noisy()
    assert nodewise.check(proto, (X,), against=module).verdict == "pass"
    module.heads["last"].weight.data *= 1.01
    assert blamed(nodewise.check(proto, (X,), against=module)) == ["heads.last"]


def test_inputs_may_be_generated_read_from_a_file_or_larger_than_a_fixed_batch(healthy, tmp_path):
    np.savez(tmp_path / "x.npz", x0=X.numpy())
    assert nodewise.check(healthy["dynamo"], against=Net())
    assert nodewise.check(healthy["dynamo"], tmp_path / "x.npz", against=Net())
    assert nodewise.check(exported(Net(), X[:1], is_free=False), X, against=Net())


def test_inputs_that_the_module_does_not_take_are_the_callers_mistake(healthy):
    with pytest.raises(nodewise.InputError, match=r"Net does not run on these inputs. RuntimeError"):
        nodewise.check(healthy["dynamo"], X[:, :2], against=Net())


def test_nodes_carry_their_source_with_no_module_at_hand(healthy):
    sources = [node.source for node in nodewise.check(healthy["dynamo"], X).nodes if node.op == "Add"]
    assert (sources[0].module, sources[0].line) == ("blocks.0", line_of(Block.forward, "y += x"))
    modules = {node.source.module for node in nodewise.check(healthy["torchscript"], X).nodes if node.op == "Relu"}
    assert modules == {f"blocks.{number}.relu" for number in range(3)}


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.function = nn.Linear(6, 6), nn.Linear(6, 6), function
        self.places = nn.Parameter(torch.randn(1, 40, 6))

    def forward(self, *inputs):
        return self.function(self, *inputs)


ROWS = X[:, 0, 0]


def attend(module, x, mask):
    """The two give a position that attends to nothing other values."""
    if not is_exporting():
        return module.b(nn.functional.scaled_dot_product_attention(x, x, module.a(x), mask))
    scores = x @ x.transpose(1, 2) / 6**0.5 + torch.where(mask, 0, torch.finfo(x.dtype).min)
    return module.b(scores.softmax(-1) @ module.a(x))


@pytest.mark.parametrize(
    ("function", "inputs", "verdict"),
    [
        (lambda m, x: m.a(x[: len(x)]), [ROWS], "fail"),
        (lambda m, x: torch.cat([m.a(x[n : n + 4]) for n in range(0, len(x), 4)]), [ROWS], "fail"),
        (lambda m, x: m.b(m.a(x).half().float() if is_exporting() else m.a(x)), [ROWS], "fail"),
        (lambda m, x: (m.a(x) + torch.randn_like(x)) * (1.01 if is_exporting() else 1), [ROWS], "fail"),
        (lambda m, x: m.a(x).argmax(1).to(torch.float32 if is_exporting() else torch.int64), [ROWS], "fail"),
        (lambda m, x, state: m.a(x) + state * (2 if is_exporting() else 1), [ROWS, 0 * ROWS], "fail"),
        (lambda m, x, y: m.a(x) + (x + 0 * y if is_exporting() else y), [ROWS, ROWS.clone()], "fail"),
        (lambda m, x: tuple(m.a(x).relu().topk(5)), [ROWS], "pass"),
        (attend, [X[:, 0], (torch.arange(6) > 1).expand(3, 6, 6).tril()], "pass"),
        (lambda *given: attend(*given) - 40, [X[:, 0], (torch.arange(6) > 0).expand(3, 6, 6).tril()], "pass"),
    ],
    ids=["slice", "chunks", "cast", "after a draw", "type", "zeros", "equal", "ties", "masked rows", "offset"],
)
def test_what_one_sample_could_hide_fails_and_what_is_open_passes(function, inputs, verdict):
    proto = exported(Does(function), *inputs, is_free=len(inputs) == 1 or function is attend)
    assert nodewise.check(proto, tuple(inputs), against=Does(function)).verdict == verdict


def test_an_argument_that_the_exporter_dropped_is_not_fed():
    module, inputs = Does(lambda m, x, unused, y: m.a(x) * y), (ROWS, ROWS + 1, ROWS + 2)
    assert nodewise.check(exported(module, *inputs, is_free=False), inputs, against=module)


def test_keywords_keep_their_places_and_torch_cond_runs():
    class Choice(Does):
        def forward(self, x, p=None, q=None):
            return torch.cond(x.sum() > 0, self.a, self.b, (x + p,)) - q

    module, keywords = Choice(None).eval(), {"q": 3 * ROWS, "p": 2 * ROWS}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module, (ROWS,), kwargs=keywords, input_names=["i", "j", "k"], verbose=False)
    assert nodewise.check(program, (ROWS, keywords), against=module)


def test_rows_of_a_parameter_that_a_slice_leaves_out_count():
    module = Does(lambda m, x: x + m.places[0, : x.shape[0]])
    proto = exported(module, ROWS, do_constant_folding=False)
    module.places.data[0, 30:] = 0
    assert '"places" in 10 rows' in nodewise.check(proto, ROWS, against=module).summary
