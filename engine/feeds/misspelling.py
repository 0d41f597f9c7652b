"""Telling a misspelt optional input from a tensor that a file merely holds too, such as labels or recorded outputs."""

import difflib
from collections.abc import Mapping

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import fit, title_of
from nodewise.engine.feeds.linking import Links
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.pictures import Pictures
from nodewise.engine.formats.stored import Stored
from nodewise.engine.ir.graph import Port, lengths_key
from nodewise.engine.report.remarks import collected_remarks

# By difflib's ratio, one wrong letter in four scores 0.75, and "labels" beside "label_weights" 0.67.
CLOSE = 0.75


def refuse_misspelt(model: Model, table: Mapping[str, str], sample: Links) -> None:
    """Otherwise the input would keep its default, and the check would pass on data that the user did not mean."""
    graph = model.graph
    ports = {port.name: port for port in graph.inputs if port.name not in sample.linked}
    unfilled = {key: ports[name] for key, name in table.items() if name in ports}
    called = {
        stored: stored.key or stored.name or stored.stem or ""
        for stored in sample.spare
        if not isinstance(stored.values, Pictures)
    }
    own = {*graph.outputs, *graph.producers, *graph.constants, *graph.labels.values()}
    own |= set(map(lengths_key, called.values()))  # The lengths of a sequence that is itself left out.
    for stored, name in called.items():
        if name not in own and (key := _meant(model, name, stored, unfilled)):
            raise InputError(
                "unknown_input",
                f'{stored.file} holds "{name}", which is no input of {model.name}. Did you mean "{key}"? '
                f'If not, rename or remove "{name}", or give {title_of(graph, unfilled[key].name)} as well.',
            )


def _meant(model: Model, name: str, stored: Stored, unfilled: Mapping[str, Port]) -> str | None:
    keys = {_letters(key): key for key in unfilled}
    letters = _letters(name)
    # A short name has no letters to spare, so one that is wrong in three counts too.
    for near in difflib.get_close_matches(letters, keys, cutoff=CLOSE if len(letters) > 3 else 0.66):
        if sorted(near) == sorted(letters) or _would_fit(model, unfilled[keys[near]], stored):
            return keys[near]
    return None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name


def _would_fit(model: Model, port: Port, stored: Stored) -> bool:
    try:
        with collected_remarks():
            fit(model, port, stored)
    except InputError:
        return False
    return True
