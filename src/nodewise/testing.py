"""For tests that hold a model to its original."""

from typing import Any

from nodewise.service.api.arguments import Inputs, ModelLike
from nodewise.service.api.functions import check
from nodewise.service.api.report import Report


def assert_verified(model: ModelLike, inputs: Inputs = None, **options: Any) -> Report:
    """As `nodewise.check`, but raises AssertionError with the findings unless the verdict is `pass`."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    report = check(model, inputs, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report
