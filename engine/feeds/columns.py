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
    # The headings x,y,z above the values of an input "x" are a coincidence.
    has_place = stored.key or required == 1 or stored.stem in ports
    if not named or (stored.key and list(headings) != [stored.key]):
        return []
    if has_place and len(headings) > 1 and not all(_takes_column(port, table.rows, len(named)) for port in named):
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
