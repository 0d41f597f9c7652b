"""Finding and reading the report that a check is held to."""

import json
from collections.abc import Callable
from functools import partial

from nodewise.engine.errors import InputError
from nodewise.engine.report.baseline import held_to_baseline
from nodewise.engine.report.schema import Report
from nodewise.engine.request import Request, Source

MOST_BYTES = 512 << 20


def read_baseline(source: Source) -> Report:
    from pydantic import TypeAdapter, ValidationError  # Here, since a check's child process has no need of it.

    with source.open() as file:
        data = file.read(MOST_BYTES)
    try:  # A shell on Windows may have saved it as UTF-16, or with a byte order mark.
        return TypeAdapter(Report).validate_json(data.decode(json.detect_encoding(data)))
    except (ValidationError, UnicodeError):
        message = f"{source.name} is no report of nodewise. A baseline is a file that --json has written."
        raise InputError("not_a_report", message) from None


def baseline_of(request: Request) -> Callable[[Report], Report]:
    """What the request's baseline makes of a report. It is read now, to refuse a wrong file before the work."""
    if request.baseline is None:
        return lambda report: report
    return partial(held_to_baseline, baseline=read_baseline(request.baseline), name=request.baseline.name)
