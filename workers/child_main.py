"""The child process: runs one verification after another for its worker."""

import json
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from engine.errors import InputError, Unsupported, unexpected
from engine.request import Request, Source
from engine.verify.bundle import Bundle
from engine.verify.check import check
from workers.files import FileStore, chunks_of
from workers.jobs import Order, Upload

PROGRESS_SECONDS = 0.25
Send = Callable[[dict[str, Any]], None]


def _zipped(bundle: Bundle, files: FileStore) -> str | None:
    with tempfile.TemporaryDirectory(prefix="nodewise-") as scratch:
        if not bundle.write(folder := Path(scratch) / "bundle"):
            return None
        with Path(shutil.make_archive(str(folder), "zip", folder)).open("rb") as archive:
            return files.add(chunks_of(archive))


def verify(order: Order, files: FileStore, send: Send) -> dict[str, Any]:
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
    request = Request(source(order.model), inputs, expected, order.options.for_engine(), against)
    outcome = check(request, progress)
    return {
        "state": "done",
        "report": outcome.report.to_json(),
        "verdict": outcome.report.verdict,
        "summary": outcome.report.summary,
        "converted_sha256": files.add([outcome.converted.SerializeToString()]) if outcome.converted else None,
        "bundle_sha256": _zipped(outcome.bundle, files) if outcome.bundle else None,
    }


def main() -> None:
    line = Connection(int(sys.argv[1]))

    def send(message: dict[str, Any]) -> None:
        line.send_bytes(json.dumps(message).encode())

    while True:
        try:
            task = json.loads(line.recv_bytes())
        except EOFError:
            return
        try:
            send(verify(Order.model_validate(task["order"]), FileStore(Path(task["data"])), send))
        except (InputError, Unsupported) as error:
            send({"state": "error", "error": str(error), "error_code": error.code})
        except Exception as error:
            traceback.print_exc()
            code, message = unexpected(error)
            send({"state": "error", "error": message, "error_code": code})


if __name__ == "__main__":
    main()
