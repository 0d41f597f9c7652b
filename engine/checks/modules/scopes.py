"""The exporter's names for modules, as the paths of the recorded one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from nodewise.engine.formats.onnx_origins import CALLED_AGAIN, Origin
from nodewise.engine.ir.graph import Node


def _is_within(short: Sequence[str], long: Sequence[str]) -> bool:
    rest = iter(long)
    return all(part in rest for part in short)


def resolved(origins: Mapping[Node, Origin], modules: Mapping[str, str]) -> dict[Node, Origin]:
    """One side may have a wrapper that the other lacks. The older exporter omits containers that do not run."""
    by_last: dict[str, list[str]] = defaultdict(list)
    for path in filter(None, modules):
        by_last[path.rpartition(".")[2]].append(path)

    @cache
    def path_of(scope: str) -> str | None:
        if scope in modules:
            return modules[scope]
        for parts in (scope.split("."), [CALLED_AGAIN.sub("", part) for part in scope.split(".")]):
            paths = {path: path.split(".") for path in by_last[parts[-1]]}
            gaps = {
                modules[path]: abs(len(own) - len(parts))
                for path, own in paths.items()
                if _is_within(parts, own) or parts[-len(own) :] == own
            }
            if len(nearest := [path for path, gap in gaps.items() if gap == min(gaps.values())]) == 1:
                return nearest[0]
        return None

    found = {
        node: replace(origin, modules=tuple(filter(None, map(path_of, origin.modules))))
        for node, origin in origins.items()
    }
    is_foreign = any(o.modules for o in origins.values()) and not any(o.modules for o in found.values())
    return {} if is_foreign else found
