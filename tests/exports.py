"""Published PyTorch models, exported by both exporters, healthy and with planted faults: `python -m tests.exports`.

With `--speed` it times the whole call beside PyTorch's own verify_onnx_program.
"""

import argparse
import contextlib
import inspect
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers

import nodewise


class Planted(torch.nn.Module):
    """Stands in the place of a module, and is right in eager mode."""

    def __init__(self, inner, fault):
        super().__init__()
        self.inner, self.fault = inner, fault

    def forward(self, x):
        y = self.inner(x)
        if self.fault == "branch" and (torch.onnx.is_in_onnx_export() or torch.compiler.is_exporting()):
            y = y * 1.01
        if self.fault == "size":
            # The default exporter keeps int() of a size symbolic, so there the number is spelt out.
            y = y[: 2 if torch.compiler.is_exporting() else int(y.shape[0])]
        return y


class FirstOutput(torch.nn.Module):
    def __init__(self, model, **settings):
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x, attention_mask=None):
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.model(x, **masks, **self.settings)[0]


def text(vocabulary):
    mask = torch.ones(2, 16, dtype=torch.int64)
    mask[1, 11:] = 0
    return torch.randint(1000, vocabulary, (2, 16)), mask


def pretrained(kind, name):
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def resnet18():
    """timm's weights, in the same network as transformers builds it."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 1000}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    theirs = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    renamings = [
        ("resnet.embedder.embedder.convolution", "conv1"),
        ("resnet.embedder.embedder.normalization", "bn1"),
        ("classifier.1", "fc"),
        ("shortcut.convolution", "downsample.0"),
        ("shortcut.normalization", "downsample.1"),
        *((f"resnet.encoder.stages.{n}.layers", f"layer{n + 1}") for n in range(4)),
        *(
            (f"layer.{n}.{a}", f"{b}{n + 1}")
            for n in range(2)
            for a, b in (("convolution", "conv"), ("normalization", "bn"))
        ),
    ]
    for name, tensor in model.state_dict().items():
        for old, new in renamings:
            name = name.replace(old, new)
        tensor.copy_(theirs[name])
    return model


MODELS = {
    "resnet18": lambda: (FirstOutput(resnet18()), (torch.randn(2, 3, 224, 224),)),
    "distilbert": lambda: (FirstOutput(pretrained("AutoModel", "distilbert/distilbert-base-uncased")), text(30000)),
    "vit": lambda: (
        FirstOutput(pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224")),
        (torch.randn(2, 3, 224, 224),),
    ),
    "gpt2": lambda: (
        FirstOutput(pretrained("AutoModelForCausalLM", "openai-community/gpt2"), use_cache=False),
        text(50000),
    ),
    "whisper": lambda: (
        FirstOutput(pretrained("AutoModel", "openai/whisper-tiny").encoder),
        (torch.randn(2, 80, 3000),),
    ),
}


def export(module, inputs, path, dynamo):
    names = ["x", "attention_mask"][: len(inputs)]
    axes = {name: {0: "batch", 1: "length"} if inputs[1:] else {0: "batch"} for name in names}
    return torch.onnx.export(module, inputs, path, input_names=names, dynamic_axes=axes, dynamo=dynamo, verbose=False)


def victim(module):
    """A layer with weights, in the middle of the model."""
    kinds = (torch.nn.Linear, torch.nn.Conv2d, transformers.pytorch_utils.Conv1D)
    layers = [path for path, each in module.named_modules() if isinstance(each, kinds)]
    return layers[len(layers) // 2 + 1]


@contextlib.contextmanager
def planted(module, path, fault):
    layer = module.get_submodule(path)
    module.set_submodule(path, Planted(layer, fault).eval())
    try:
        yield
    finally:
        module.set_submodule(path, layer)


def attempt(module, inputs, file, dynamo, fault):
    """What is wrong with the report, if anything."""
    path = victim(module)
    with planted(module, path, fault) if fault in ("branch", "size") else contextlib.nullcontext():
        weight = module.get_submodule(path).weight if fault == "weight" else torch.zeros(1)
        right = weight.detach().clone()
        weight.data *= 1.01
        export(module, inputs, file, dynamo)
        weight.data.copy_(right)
        start = time.monotonic()
        report = nodewise.check(file, inputs, against=module)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    named = [finding.source and finding.source.module for finding in errors]
    lines, first = inspect.getsourcelines(Planted.forward)
    branch = first + next(number for number, line in enumerate(lines) if '"branch"' in line)
    is_right = report.passed if fault == "none" else named == [path]
    is_right = is_right and (fault != "branch" or errors[0].source.line in (branch, branch + 1))
    return time.monotonic() - start, None if is_right else f"{path} was wanted: {[e.source for e in errors]}\n{report}"


def speed(name, module, inputs):
    """The first call pays for the child process."""
    from torch.onnx.verification import verify_onnx_program

    program, times = export(module, inputs, None, dynamo=True), []
    for call in [lambda: nodewise.testing.assert_verified(program, inputs, against=module)] * 2 + [
        lambda: verify_onnx_program(program, inputs, compare_intermediates=True)
    ]:
        start = time.monotonic()
        call()
        times.append(time.monotonic() - start)
    print(
        f"{name}: nodewise {times[0]:.1f} s, again {times[1]:.1f} s; verify_onnx_program {times[2]:.1f} s", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--faults", nargs="+", default=["none", "weight", "branch", "size"])
    parser.add_argument("--exporters", nargs="+", default=["torchscript", "dynamo"])
    parser.add_argument("--speed", action="store_true")
    options, misses = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for name in options.models:
        torch.manual_seed(0)
        module, inputs = MODELS[name]()
        if options.speed:
            speed(name, module.eval(), inputs)
            continue
        for exporter, fault in ((e, f) for e in options.exporters for f in options.faults):
            with tempfile.TemporaryDirectory() as folder:
                seconds, miss = attempt(module.eval(), inputs, Path(folder, "export.onnx"), exporter == "dynamo", fault)
            print(f"{name}, {exporter}, fault {fault}: {miss or 'right'} ({seconds:.1f} s)", flush=True)
            misses += bool(miss)
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
