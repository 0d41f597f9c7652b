"""The child process: runs one verification after another for its worker."""

import contextlib
import errno
import json
import logging
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodewise.engine.errors import InputError, Unsupported, unexpected
from nodewise.engine.request import Request, Source
from nodewise.workers.files import FileStore, chunks_of
from nodewise.workers.jobs import Order, Upload
from nodewise.workers.tuning import prepare_for_checks

if TYPE_CHECKING:
    from nodewise.engine.reproduce.bundle import Bundle

PROGRESS_SECONDS = 0.25
Send = Callable[[dict[str, Any]], None]


def _zipped(bundle: "Bundle", files: FileStore) -> str | None:
    with tempfile.TemporaryDirectory(prefix="nodewise-") as scratch:
        if not bundle.write(folder := Path(scratch) / "bundle"):
            return None
        with Path(shutil.make_archive(str(folder), "zip", folder)).open("rb") as archive:
            return files.add(chunks_of(archive))


def verify(order: Order, files: FileStore, send: Send, after_death: str | None, memory: int) -> dict[str, Any]:
    """`memory` is the most of the host's that the worker allows for tensors."""
    from nodewise.engine.arrays.device import choose_device
    from nodewise.engine.check import check

    def source(upload: Upload) -> Source:
        return Source(files.path(upload.sha256), upload.name)

    last_sent = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal last_sent
        if done == total or time.monotonic() - last_sent > PROGRESS_SECONDS:
            last_sent = time.monotonic()
            send({"progress": {"done": done, "total": total}})

    expected, against = (source(upload) if upload else None for upload in (order.expected, order.against))
    inputs = tuple(map(source, order.inputs))
    options = order.options.for_engine()
    device = choose_device(options.device)
    device = replace(device, memory=min(device.memory, memory)) if device.buffers == "cpu" else device
    request = Request(source(order.model), inputs, expected, options, against)
    outcome = check(request, progress, device, after_death)
    return {
        "state": "done",
        "report": outcome.report.to_json(),
        "verdict": outcome.report.verdict,
        "summary": outcome.report.summary,
        "converted_sha256": files.add([outcome.converted.SerializeToString()]) if outcome.converted else None,
        "bundle_sha256": _zipped(outcome.bundle, files) if outcome.bundle else None,
    }


def _failure(error: Exception) -> tuple[str, str]:
    if isinstance(error, InputError | Unsupported):
        return error.code, str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "storage", f"The worker cannot store the job's files: {error.strerror}."
    logging.getLogger("nodewise.child").error("The check failed", exc_info=error)
    return unexpected(error)


def main() -> None:
    # A service manager may signal every process at once. The worker decides how long the job may still run.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # When memory runs out, Linux is to kill this process and not Redis.
        Path("/proc/self/oom_score_adj").write_text("1000")
    prepare_for_checks()
    line = Connection(int(sys.argv[1]))

    def send(message: dict[str, Any]) -> None:
        line.send_bytes(json.dumps(message, ensure_ascii=False).encode(errors="replace"))

    while True:
        try:
            task = json.loads(line.recv_bytes())
        except EOFError:
            return
        try:
            order, files = Order.model_validate(task["order"]), FileStore(Path(task["data"]))
            send(verify(order, files, send, task["after_death"], task["memory"]))
        except Exception as error:
            code, message = _failure(error)
            send({"state": "error", "error": message, "error_code": code})


if __name__ == "__main__":
    main()
