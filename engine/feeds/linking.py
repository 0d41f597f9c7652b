"""Which of a model's tensors each stored tensor stands for."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nodewise.engine.errors import InputError
from nodewise.engine.formats.stored import Stored
from nodewise.engine.ir.graph import Graph, lengths_key
from nodewise.engine.report.remarks import remark


@dataclass(frozen=True)
class Links:
    linked: dict[str, Stored]
    spare: list[Stored]


def key_table(graph: Graph, names: Sequence[str]) -> dict[str, str]:
    """Every key that may stand for one of these tensors: its name, or its CNTK label where that is unique."""
    counts = Counter(graph.labels[name] for name in names if name in graph.labels)
    table = {graph.labels[name]: name for name in names if counts[graph.labels.get(name, "")] == 1}
    table |= {name: name for name in names}
    return {lengths_key(key): lengths_key(name) for key, name in table.items() if name in graph.lengths} | table


def suggestion(key: str, known: Sequence[str]) -> str:
    return "".join(f' Did you mean "{name}"?' for name in difflib.get_close_matches(key, known, n=1))


def link(
    groups: Sequence[Sequence[Stored]],
    table: Mapping[str, str],
    order: Sequence[str],
    *,
    by_position: bool = True,
) -> list[Links]:
    """By name where `table` knows it, and else by place in `order`, if the places given are exactly those."""
    complete = by_position and {s.position for group in groups for s in group} - {None} == set(range(len(order)))
    return [_link([_settled(stored, table) for stored in group], table, order, complete) for group in groups]


def _settled(stored: Stored, table: Mapping[str, str]) -> Stored:
    """A doubtful key that is not even a misspelling of a tensor's name is a part of the file's name."""
    if stored.key and stored.key_in_doubt and not suggestion(stored.key.casefold(), list(map(str.casefold, table))):
        return replace(stored, key=None)
    return stored


def _named(stored: Stored, table: Mapping[str, str]) -> str | None:
    keys = (stored.key, stored.name) if stored.key else (stored.name, stored.stem)
    return next((table[key] for key in keys if key is not None and key in table), None)


def _placed(stored: Stored, order: Sequence[str], complete: bool) -> str | None:
    if stored.key:
        return None
    if complete and stored.position is not None:
        return order[stored.position]
    return order[0] if stored.lone and len(order) == 1 else None


def _link(group: Sequence[Stored], table: Mapping[str, str], order: Sequence[str], complete: bool) -> Links:
    linked: dict[str, Stored] = {}
    unnamed, spare = [], []
    for stored in group:
        if (target := _named(stored, table)) is None:
            unnamed.append(stored)
        elif linked.setdefault(target, stored) is not stored:
            raise InputError("duplicate_input", f'{stored.file} holds "{target}" twice, under two of its names.')
    for stored in unnamed:
        target = _placed(stored, order, complete)
        if target is None or linked.setdefault(target, stored) is not stored:
            spare.append(stored)
        elif stored.name or len(order) > 1:
            called = f'The tensor "{stored.name}"' if stored.name else f"The unnamed tensor {stored.position}"
            remark(f'{called} was taken for "{target}", by its position.')
    return Links(linked, spare)
