"""`gradients=True` holds a module's own backward pass to its export."""

import io
import warnings

import pytest
import torch
from torch import nn

import nodewise


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, error):
        context.save_for_backward(x)
        context.error = error
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient * (1 + context.error), None


class Activation(nn.Module):
    error = 0.0

    def forward(self, x):
        return Cube.apply(x, self.error)


class Network(nn.Module):
    """Exporters fold its normalisation, transpose its matrices, and merge its equal parameters."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)
        self.first, self.cube, self.last = nn.Linear(6, 8), Activation(), nn.Linear(8, 3)
        self.before, self.after = nn.LayerNorm(6), nn.LayerNorm(6)
        self.norm.running_var.uniform_(2, 3)

    def forward(self, x):
        y = self.after(self.before(self.norm(self.conv(x.relu_()))).sin())
        return self.last(self.cube(self.first(y).tanh()).sin())


def exported(module, x):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x.clone(),), file := io.BytesIO(), dynamo=False, input_names=["x"])
    return file.getvalue()


@pytest.fixture
def network():
    torch.manual_seed(0)
    module, x = Network().eval(), torch.randn(2, 2, 8)
    return module, exported(module, x), x


def test_a_right_backward_pass_passes_and_leaves_the_module_alone(network):
    module, model, x = network
    report = nodewise.check(model, x, against=module, gradients=True)
    assert (report.verdict, {gradient.status for gradient in report.gradients}) == ("pass", {"ok"})
    assert {"x.grad", "first.weight.grad", "last.bias.grad"} <= {gradient.name for gradient in report.gradients}
    assert "before.weight.grad + after.weight.grad" in {gradient.name for gradient in report.gradients}
    assert any("conv.weight" in limit.message and "not compared" in limit.message for limit in report.coverage)
    assert [each.grad for each in (x, *module.parameters()) if each.grad is not None] == []
    assert not x.requires_grad


def test_a_custom_backward_that_is_wrong_by_one_percent_is_named(network):
    module, model, x = network
    module.cube.error = 0.01
    assert nodewise.check(model, x, against=module, gradients=False).verdict == "pass"
    (finding,) = nodewise.check(model, x, against=module, gradients=True).findings
    assert (finding.kind, finding.nodes, finding.source.module) == ("gradient", ["/cube/Pow"], "cube")
    assert {"x.grad", "first.weight.grad", "first.bias.grad"} <= set(finding.tensors)
    assert not any(name.startswith("last") for name in finding.tensors)


def test_a_gradient_that_goes_to_the_wrong_rows_is_named_though_it_keeps_its_sum():
    class Peak(nn.Module):
        def forward(self, x):
            return x.amax(0) if torch.onnx.is_in_onnx_export() else x.mean(0) + (x.amax(0) - x.mean(0)).detach()

    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 8), Peak(), nn.Linear(8, 2)).eval(), torch.randn(5, 3, 4)
    (finding,) = nodewise.check(exported(module, x), x, against=module, gradients=True).findings
    assert (finding.nodes, "0.bias.grad" in finding.tensors) == (["/1/ReduceMax"], False)


def test_a_tied_table_that_the_export_holds_twice_is_no_fault():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 9, bias=False)).eval()
    module[3].weight, ids = module[0].weight, torch.tensor([[1, 5, 1]])
    report = nodewise.check(exported(module, ids), ids, against=module, gradients=True)
    assert (report.verdict, "1.weight.grad" in [gradient.name for gradient in report.gradients]) == ("pass", True)


def test_the_padding_row_of_an_embedding_is_no_fault():
    module, ids = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Tanh()).eval(), torch.tensor([[0, 5, 1]])
    report = nodewise.check(exported(module, ids), ids, against=module, gradients=True)
    assert (report.verdict, [gradient.status for gradient in report.gradients]) == ("pass", ["ok"])


def test_gradients_are_recorded_only_from_a_module(network):
    _, model, x = network
    with pytest.raises(nodewise.InputError, match="needs a module"):
        nodewise.check(model, x, gradients=True)
