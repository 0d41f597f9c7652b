"""The child process: carries out one task after another, and answers in JSON."""

import contextlib
import gc
import json
import os
import pkgutil
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodewise.engine.errors import explained, writing
from nodewise.engine.report.health import Distrust
from nodewise.engine.runtimes.onnxruntime.installation import require_one_build
from nodewise.workers import processes
from nodewise.workers.baselines import baseline_of
from nodewise.workers.child import SUPERVISED
from nodewise.workers.examining import Examination
from nodewise.workers.offers import Offer
from nodewise.workers.task import Errand, Status, Task
from nodewise.workers.tuning import prepare_for_checks

if TYPE_CHECKING:
    from nodewise.engine.arrays.device import Device

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

PROGRESS_SECONDS = 0.1
Send = Callable[[str, object], None]


def _carry_out(task: Task, send: Send) -> None:
    from nodewise.engine.doctor.examination import examined_device

    device, distrusted = examined_device(task.request.options.device)
    try:
        _check(task, device, distrusted, send)
    finally:
        if device.buffers != "cpu":  # An idle worker is to leave the GPU to others.
            gc.collect()
            device.reclaim()


def _check(task: Task, device: "Device", distrusted: Sequence[Distrust], send: Send) -> None:
    from nodewise.engine.check import check

    last_sent = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal last_sent
        if done == total or time.monotonic() - last_sent > PROGRESS_SECONDS:
            last_sent = time.monotonic()
            send("status", Status("checking", done, total))

    if task.host_memory and device.buffers == "cpu":
        device = replace(device, memory=min(device.memory, task.host_memory))
    if job := task.repairing:
        from nodewise.engine.fix import fix

        def announce(step: int) -> None:
            send("status", Status("repairing", step))

        hooks: dict[str, Any] = {"held": baseline_of(task.request), "announce": announce, "fatal": job.fatal}
        send("report", fix(task.request, job.before, job.output, device=device, distrusted=distrusted, **hooks))
        send("reproductions", [])
        return
    outcome = check(task.request, progress, device, task.after_death, distrusted=distrusted)
    if task.converted and outcome.converted:
        task.converted.write_bytes(outcome.converted.SerializeToString())
    send("report", outcome.report)
    folders = []
    if task.bundle and outcome.bundle:
        send("status", Status("reproducing"))
        with writing(task.bundle):
            folders = outcome.bundle.write(task.bundle)
        if shortfall := outcome.bundle.shortfall(folders):
            send("remark", shortfall)
    send("reproductions", list(map(str, folders)))


def _offer() -> Offer:
    from nodewise.engine.doctor.examination import examined_device
    from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime

    device, distrusted = examined_device("auto")
    device.reclaim()
    trouble = distrusted[0].reason if distrusted else device.fallback
    return Offer(device.buffers, version=OnnxRuntime.beside(device).version, trouble=trouble)


def _examine(examination: Examination, send: Send) -> None:
    from nodewise.engine.doctor.examination import examine

    for result in examine(examination.device, examination.target):
        send("result", result)
    send("examined", None)


def _listen(line: Any, tasks: "queue.SimpleQueue[object]") -> None:
    """The line closes when the parent ends, however that happens. Nothing here is to outlive it."""
    try:
        with contextlib.suppress(EOFError, OSError):
            while True:
                tasks.put(line.recv())
    finally:
        processes.kill_group(os.getpid())


def main(handle: str, needed_soon: str, *flags: str) -> None:
    if SUPERVISED in flags:  # A service manager may signal every process at once. The worker gives the job its time.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # When memory runs out, Linux is to kill this process and not its parent.
        Path("/proc/self/oom_score_adj").write_text("1000")
    line, tasks = Connection(int(handle)), queue.SimpleQueue[object]()

    def send(kind: str, content: object) -> None:
        line.send_bytes(json.dumps({kind: content}, default=vars, allow_nan=False).encode())

    with contextlib.suppress(Exception):  # A broken installation fails again in the first task, which reports it.
        prepare_for_checks(int(needed_soon))
    threading.Thread(target=_listen, args=(line, tasks), daemon=True).start()
    while True:
        try:
            task = tasks.get()
            if isinstance(task, Errand):
                function = pkgutil.resolve_name(f"nodewise.engine.{task.function}")
                send("returned", function(task.request, *task.arguments))
                continue
            require_one_build()
            match task:
                case Task():
                    _carry_out(task, send)
                case Examination():
                    _examine(task, send)
                case _:
                    send("offer", _offer())
        except Exception as raised:
            error = explained(raised)
            send("error", [error.code, str(error), error.traceback])


if __name__ == "__main__":
    main(*sys.argv[1:])
