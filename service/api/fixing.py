"""A repair on this machine. The command and the Python function both come here."""

from functools import partial
from pathlib import Path

from nodewise.engine.errors import InputError
from nodewise.service import repair_lines
from nodewise.service.api.calls import Call, require_writable, with_tokenizer
from nodewise.service.api.checked import Checked
from nodewise.service.api.local import rendered
from nodewise.service.terminal import Show, stage_at
from nodewise.workers.child import Child
from nodewise.workers.offers import require_version
from nodewise.workers.repairing import run_repair
from nodewise.workers.task import Status, Task


def fix(child: Child, call: Call, output: Path, show: Show) -> Checked:
    def watch(status: Status) -> None:
        is_repairing = status.stage == "repairing"
        show(
            f"Trying repairs, step {status.done}" if is_repairing else stage_at(status.done, status.total),
            status.done,
            status.total,
        )

    if output.suffix.lower() == ".ort":
        cause = "onnxruntime takes a file of that name to be in its own format, and the repaired model is ONNX"
        raise InputError("unwritable", f"Cannot write {output}: {cause}. End the name with .onnx.")
    call = with_tokenizer(call)
    require_writable([output], call.sources)
    if call.options.runtime_version:
        require_version(call.options.runtime_version, call.request.options.target)
    report = run_repair(child, Task(call.request), output, watch).report
    return Checked(report, partial(rendered, report), repair_lines.lines(report))
