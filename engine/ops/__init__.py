"""Operators, written from their specifications against an array module: NumPy or CuPy.

Importing this package registers every operator in it. docs/architecture.md says how to add one.
"""

import importlib
import pkgutil


def register_operators(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


register_operators(__name__)
