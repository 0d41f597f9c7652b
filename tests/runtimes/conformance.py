"""onnx's conformance cases, checked on OpenVINO. Each case's own outputs say whether the verdict is the right one.

python -m tests.runtimes.conformance [PATTERN] prints every case that does not simply pass, and then the counts.
"""

import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from nodewise.engine.deployment import Deployment, Target
from nodewise.engine.errors import NodewiseError
from nodewise.engine.runtimes.choosing import runtime_for
from tests.support import conformance
from tests.support.models import CPU, report_on

# A value in each lies midway between two steps of the quantiser, where a kernel may take either.
ON_A_BOUNDARY = ("test_quantizelinear_uint16", "test_dynamicquantizelinear", "test_dynamicquantizelinear_expanded")


def gives_the_outputs(runtime, case):
    """To the case's own tolerance, which is far wider than a kernel's bound. Near zero it is not, so that is raised."""
    (inputs, outputs), model = case.data_sets[0], conformance.model_of(case.model)
    results = runtime.open_as_written(case.model).run(conformance.sample_of(model, inputs))
    floats = (y for y in results.values() if y.dtype.kind == "f")
    largest = max((float(abs(y[np.isfinite(y)]).max(initial=0)) for y in floats), default=0)
    try:
        conformance.assert_outputs(
            results, model, outputs, replace(case, atol=max(case.atol, 1e-7) + case.rtol * min(largest, 1))
        )
    except AssertionError:
        return False
    return True


def outcome(runtime, case, folder):
    inputs = conformance.sample_of(conformance.model_of(case.model), case.data_sets[0][0])
    if not all(isinstance(value, np.ndarray) for value in inputs.values()):
        return "takes no tensors", ""
    onnx.save(case.model, folder / "model.onnx")
    files = [folder / f"tensor{n}.pb" for n in range(len(inputs))]
    for file, (name, value) in zip(files, inputs.items(), strict=True):
        onnx.save_tensor(onnx.numpy_helper.from_array(value, name), file)
    try:
        report = report_on(folder / "model.onnx", *files, runtime=runtime)
    except NodewiseError as error:
        return "no verdict", str(error)
    faults = [finding for finding in report.findings if finding.severity == "error"]
    if faults and faults[0].kind == "crash":
        return "cannot run", faults[0].message
    if report.verdict == "incomplete":
        return "no verdict", " ".join([report.summary, *(node.reason or "" for node in report.nodes[-1:])])
    is_right = gives_the_outputs(runtime, case)
    if faults:
        where = "as deployed" if "As deployed" in faults[0].message else "as written"
        return f"wrong {where}{', within the tolerance of the case' * is_right}", faults[0].message
    if is_right:
        return "passes", ""
    is_open = any(node.status in ("ambiguous", "random") for node in report.nodes)
    is_open |= case.name in ON_A_BOUNDARY
    return "gives another answer that is allowed" if is_open else "FALSE PASS", report.summary


def main(pattern=""):
    runtime, counts = runtime_for(Target("openvino"), Deployment(), CPU), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, case in conformance.cases().items():
            if re.search(pattern, name):
                kind, detail = outcome(runtime, case, Path(folder))
                counts[kind] += 1
                if detail:
                    print(f"{kind}: {name}: {detail:.400}", flush=True)
    print(f"\nOpenVINO {runtime.version}", *(f"{count:5} {kind}" for kind, count in counts.most_common()), sep="\n")
    return 1 if counts["FALSE PASS"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
