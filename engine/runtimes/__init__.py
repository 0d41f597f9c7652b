"""The runtimes that can be judged. Each is a folder here with a `runtime.py` and a `driver.py`: see docs/runtimes.md.

The front end reads this module, so it imports nothing heavy.
"""

from pathlib import Path


def drivers() -> dict[str, Path]:
    """The driver of each runtime, by the runtime's name."""
    return {path.parent.name: path for root in __path__ for path in sorted(Path(root).glob("*/driver.py"))}
