"""A hash of the values that a model was fed, by which two reports are known to be about the same inputs."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

PIECE = 1 << 20  # Elements.


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
        yield f"{value.dtype}{value.shape}".encode()
        flat = value.reshape(-1)
        yield from (flat[start : start + PIECE].tobytes() for start in range(0, flat.size, PIECE))
    elif isinstance(value, list):
        yield f"[{len(value)}]".encode()
        yield from (piece for item in value for piece in _pieces(item))
    else:
        yield ascii(value.tolist() if isinstance(value, np.ndarray) else value).encode()


def fingerprint(samples: Iterable[Mapping[str, object]]) -> str:
    """Neither the files' names and formats nor the order of the samples count."""
    digests = []
    for sample in samples:
        digest = hashlib.sha256()
        for name in sorted(sample):
            digest.update(ascii(name).encode())
            for piece in _pieces(sample[name]):
                digest.update(piece)
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
