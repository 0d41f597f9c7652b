"""Judging onnxruntime's run of a model. docs/method.md explains the steps."""

import os

# onnxruntime reads this as it is imported, and only modules of this package import it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
