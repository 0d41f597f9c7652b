"""Writing an .npz. It imports little, since a caller's own process uses it too."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nodewise.engine.ir.graph import HostArray


def write_npz(path: Path, arrays: Mapping[str, HostArray]) -> None:
    # numpy.savez would add a suffix to the path, and take a tensor named "file" for its own parameter.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
