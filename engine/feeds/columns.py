"""A table whose headings name the model's inputs, as a pipeline from scikit-learn has one for each column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nodewise.engine.formats.stored import Stored
from nodewise.engine.formats.tensor_table import Cells
from nodewise.engine.ir.graph import Port


def by_heading(group: Sequence[Stored], ports: Mapping[str, Port], required: int) -> list[Stored]:
    """`ports` has each input under every key that may stand for it."""
    return [part for stored in group for part in _columns(stored, ports, required) or [stored]]


def _columns(stored: Stored, ports: Mapping[str, Port], required: int) -> list[Stored]:
    if not isinstance(stored.values, Cells):
        return []
    table = stored.values.table
    headings = table.layout.headings
    named = [ports[heading] for heading in headings if heading in ports]
    if stored.key:
        splits = list(headings) == [stored.key]
    elif required == 1 or stored.stem in ports:  # It has a place as a whole, and x,y,z above an input "x" is chance.
        splits = bool(named) and (len(headings) == 1 or all(_takes_column(p, table.rows, len(named)) for p in named))
    else:  # A heading in the wrong case links nothing, but it is then named as not used.
        splits = not set(map(str.casefold, headings)).isdisjoint(map(str.casefold, ports))
    if not splits:
        return []
    return [
        replace(stored, values=Cells(table, index), name=heading, stem=None, lone=False)
        for index, heading in enumerate(headings)
    ]


def _takes_column(port: Port, rows: int, named: int) -> bool:
    if port.shape is None or any(size != 1 for size in port.shape[1:]):
        return False
    if len(port.shape) == 1 and rows == 1:  # The row may be the whole vector.
        return named > 1 and (isinstance(port.shape[0], str) or port.shape[0] == 1)
    return True
