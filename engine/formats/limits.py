"""How large a file's contents may be. Each limit is tested on what the file declares, before memory is spent on it."""

import math
from collections.abc import Iterable

from nodewise.engine.errors import Unsupported

GIB = 2**30
MAX_UNPACKED_BYTES = 8 * GIB
MAX_MEMBERS = 200_000
MAX_TENSOR_BYTES = 4 * GIB
MAX_TEXT_BYTES = GIB
MAX_PIXELS = 80_000_000
MAX_CONFIG_BYTES = 2**20
MAX_NODES = 500_000
MAX_RANK = 64  # NumPy holds no more axes.
MAX_NESTING = 30  # protobuf itself reads subgraphs little deeper than this.


class OverLimit(Unsupported):
    code = "over_limit"


def require_count(subject: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise OverLimit(f"{subject} has {count:,} {unit}, and the limit is {limit:,}.")


def require_bytes(subject: str, size: int, limit: int) -> None:
    if size > limit:
        raise OverLimit(f"{subject} would take {size // 2**20:,} MiB, and the limit is {limit // 2**20:,} MiB.")


def require_tensor(subject: str, shape: Iterable[int], item_bytes: int) -> None:
    require_bytes(subject, math.prod(shape) * item_bytes, MAX_TENSOR_BYTES)
