"""Operators, written from their specifications against an array module: NumPy or CuPy.

Importing this package registers every operator in it. docs/architecture.md says how to add one.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
