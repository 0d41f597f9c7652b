"""Verifies ONNX and CNTK models node by node, and names the node at fault. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nodewise import testing
    from nodewise.engine import __version__
    from nodewise.engine.errors import InputError, NodewiseError
    from nodewise.service.api.functions import check, convert, fix, run
    from nodewise.service.api.report import Report

__all__ = ["InputError", "NodewiseError", "Report", "__version__", "check", "convert", "fix", "run", "testing"]

# Each is imported when it is first used, since every process of nodewise imports this module.
_HOMES = {
    **dict.fromkeys(("check", "convert", "fix", "run"), "service.api.functions"),
    **dict.fromkeys(("InputError", "NodewiseError"), "engine.errors"),
    "Report": "service.api.report",
    "__version__": "engine",
}

if not TYPE_CHECKING:  # A type checker is to flag a misspelt name.

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module("nodewise.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'nodewise' has no attribute {name!r}")
        return getattr(importlib.import_module(f"nodewise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
