"""Whether the onnxruntime that Python finds is one whole build that can be checked. This imports it last."""

import importlib
import importlib.util
from pathlib import Path

from nodewise.engine.errors import BrokenInstallation

OLDEST = (1, 24)  # The first to tell which provider ran each node.


def builds() -> dict[str, str]:
    """The distributions that have written their files into that package's folder, with their versions."""
    spec = importlib.util.find_spec("onnxruntime")
    folders = [Path(path).parent for path in (spec and spec.submodule_search_locations) or ()]
    records = (record for folder in folders for record in sorted(folder.glob("onnxruntime*.dist-info/RECORD")))
    own = (record.parent.stem for record in records if b"\nonnxruntime/__init__.py," in b"\n" + record.read_bytes())
    return {name.replace("_", "-"): version for name, _, version in (stem.partition("-") for stem in own)}


def require_one_build() -> None:
    if len(found := builds()) > 1:
        raise BrokenInstallation(
            f"{' and '.join(' '.join(build) for build in found.items())} are installed in one folder. Each has "
            "overwritten files of the other, so a verdict would speak for neither. "
            f"Run `pip uninstall {' '.join(found)}`, and then install the one that you deploy."
        )
    try:
        version = importlib.import_module("onnxruntime").__version__
    except (ImportError, AttributeError, OSError) as error:  # Uninstalling one of two builds leaves an empty folder.
        remedy = f"pip install --force-reinstall --no-deps {next(iter(found), 'onnxruntime')}"
        raise BrokenInstallation(f"onnxruntime cannot be imported: {error}. Run `{remedy}`.") from error
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise BrokenInstallation(f"onnxruntime {version} is too old to be checked. Install {oldest} or newer.")
