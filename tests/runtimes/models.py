"""Real models on OpenVINO, on other versions and providers of onnxruntime, and from traces with planted faults."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import numpy as np
import onnx

from nodewise.engine.deployment import Target
from nodewise.engine.formats.tensors import save_tensors
from nodewise.engine.interpret.wiring import Wiring
from tests.benchmark.timing import NODEWISE
from tests.support.models import blamed, model_of, report_on
from tests.support.traces import dumped, from_the_web, thinned

MODELS = ("minilm", "resnet50")
OTHERS = (
    (["onnxruntime==1.16.3", "numpy<2"], None),
    (["onnxruntime==1.20.1"], None),
    (["onnxruntime-openvino==1.24.1"], "openvino"),
)
MOST_NAMED = 16


def installed(requirements, cache):
    if not (folder := cache / requirements[0]).exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)
    return str(folder)


def passes(title, *files, **options):
    began, report = time.monotonic(), report_on(*files, **options)
    print(
        f"{files[0].stem}, {title}: {report.verdict} in {time.monotonic() - began:.0f} s. {report.summary}", flush=True
    )
    return report.verdict == "pass"


def healthy(model, inputs, cache, folder):
    yield passes("OpenVINO", model, inputs, target=Target("openvino"))
    yield passes("OpenVINO in float32", model, inputs, target=Target("openvino"), precision="float32")
    for requirements, provider in OTHERS:
        target = Target(provider=provider, python=installed(requirements, cache))
        yield passes(requirements[0], model, inputs, target=target)
    subprocess.run([*NODEWISE, "expose", model, folder / "exposed.onnx"], check=True, capture_output=True)
    (folder / "inputs.json").write_text(json.dumps({name: x.tolist() for name, x in np.load(inputs).items()}))
    trace = from_the_web(folder / "exposed.onnx", folder / "inputs.json", folder / "web.safetensors")
    yield passes("onnxruntime-web", model, inputs, trace=trace)


def planted(model, inputs, count, folder):
    """One node's result is 1% too large."""
    proto, feeds, trace = onnx.load(model), dict(np.load(inputs)), folder / "trace.npz"
    graph, right = model_of(proto).graph, dumped(proto, feeds)
    working = filter(Wiring(graph, feeds).carries_values, graph.nodes)
    nodes = [n for n in working if (y := right[n.outputs[0]]).dtype == np.float32 and 0 < abs(y).max() < 1e30]
    for seed in range(count):
        node = nodes[np.random.default_rng(seed).integers(len(nodes))]
        whole = dumped(proto, feeds, [node.name])
        fourth = {name: whole[name] for name in (*list(graph.producers)[seed % 4 :: 4], *graph.outputs)}
        # Chance leaves gaps of any length, and within one nothing tells the nodes apart.
        parts = ("all", whole, 1), ("every fourth", fourth, MOST_NAMED)
        for title, tensors, most in (*parts, ("a random quarter", thinned(whole, graph.outputs, seed), len(nodes))):
            save_tensors(trace, tensors)
            named = {name for _, names in blamed(report_on(model, inputs, trace=trace)) for name in names}
            found = "among them" if node.name in named else "NOT among them"
            print(f"{model.stem}, {title} of the tensors: {len(named)} named, {node.name} {found}", flush=True)
            yield node.name in named and len(named) <= most


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.runtimes.models", description=__doc__)
    parser.add_argument("models", type=Path, help=f"the folder with NAME.onnx and NAME.npz of {' and '.join(MODELS)}")
    parser.add_argument("--cache", type=Path, default=Path("build/runtimes"), help="where environments are kept")
    parser.add_argument("--faults", type=int, default=10, help="how many to plant in each model")
    given, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            files = given.models.resolve() / f"{name}.onnx", given.models / f"{name}.npz"
            results += [*healthy(*files, given.cache, Path(folder)), *planted(*files, given.faults, Path(folder))]
    print(f"{sum(results)} of {len(results)} are as they should be.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
