"""The cost of checking ResNet-18's gradients, in forward runs: python -m tests.measure_gradients [SEEDS]"""

import statistics
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from nodewise.engine.arrays.device import CPU
from nodewise.engine.check import check
from nodewise.engine.interpret.run import run_model
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Request, Source
from nodewise.workers.tuning import prepare_for_checks


def unit(inputs, outputs, kernel, stride):
    norm = nn.BatchNorm2d(outputs, momentum=None)
    nn.init.normal_(norm.weight, 1, 0.1), nn.init.normal_(norm.bias, 0, 0.1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), norm)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(unit(inputs, outputs, 3, stride), nn.ReLU(), unit(outputs, outputs, 3, 1))
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


def recorded(folder, seed):
    torch.manual_seed(seed)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    net = nn.Sequential(unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *map(Block, widths, widths[1:]), *head)
    net(torch.randn(2, 3, 224, 224))  # For the normalisations' statistics.
    x, weights = torch.randn(1, 3, 224, 224, requires_grad=True), torch.randn(1, 1000)
    net.eval()(x).backward(weights)
    names = {"input_names": ["x"], "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (x,), folder / "net.onnx", dynamo=False, do_constant_folding=False, **names)
    np.savez(folder / "x.npz", x=x.detach())
    np.savez(folder / "y.npz", y=weights)
    np.savez(folder / "grad.npz", **{f"{name}.grad": t.grad for name, t in [("x", x), *net.named_parameters()]})
    model, inputs, gradients, of_y = (Source.local(folder / n) for n in ("net.onnx", "x.npz", "grad.npz", "y.npz"))
    return Request(model, (inputs,), gradients=gradients, output_gradients=of_y)


def timed(function, *arguments, **keywords):
    start = time.process_time()
    result = function(*arguments, **keywords)
    return time.process_time() - start, result


def measure(request):
    model, sample = load_model(request.model), dict(np.load(request.inputs[0].path))
    forward = statistics.median(timed(run_model, model, sample, CPU)[0] for _ in range(5))
    plain, _ = timed(check, replace(request, gradients=None, output_gradients=None), device=CPU)
    whole, outcome = timed(check, request, device=CPU)
    print(f"forward {forward:.2f} s, check {plain / forward:.0f}, with gradients {whole / forward:.0f}:", end=" ")
    print(outcome.report.verdict, outcome.report.summary.rpartition("Recorded gradients: ")[2], flush=True)


if __name__ == "__main__":
    prepare_for_checks()  # As in the process that runs a user's check.
    for number in range(int(sys.argv[1]) if sys.argv[1:] else 12):
        with tempfile.TemporaryDirectory() as scratch:
            measure(recorded(Path(scratch), number))
