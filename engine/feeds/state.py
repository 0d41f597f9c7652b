"""The inputs that a model takes back from its own outputs: a key-value cache, or a recurrent state."""

import re
from collections.abc import Mapping

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.inputs import required_inputs
from nodewise.engine.feeds.linking import suggestion
from nodewise.engine.formats.model import Model

# What marks a name as the old or the new state. The rest of the two names is the same.
OLD = re.compile(r"past(_key_values?(?=[._]\d))?|(?<![a-z])(in|input|prev|old)(?![a-z])|(?<=^[hc])_?0$")
NEW = re.compile(
    r"present(_key_values?(?=[._]\d))?|(?<![a-z])(out|output|next|new)(?![a-z])|(?<=^[hc])_?n$|(?<=state)n$"
)
STATE_LIKE = re.compile(r"past|cache|state|key|value|kv|^[hc](_?0)?$")


def _stem(name: str, mark: re.Pattern[str]) -> tuple[str, ...]:
    return tuple(re.findall(r"[a-z]+|\d+", mark.sub(" ", name.lower())))


def state_pairs(model: Model, stated: Mapping[str, str]) -> dict[str, str]:
    """Each such input, with its output. The user has `stated` those whose names do not tell."""
    inputs, outputs = [port.name for port in model.graph.inputs], list(model.graph.outputs)
    for kind, known, names in (("input", inputs, stated.keys()), ("output", outputs, stated.values())):
        for name in (name for name in names if name not in known):
            raise InputError("unknown_tensor", f'{model.name} has no {kind} "{name}".{suggestion(name, known)}')
    by_stem = {_stem(name, NEW): name for name in outputs if name not in stated.values()}
    candidates = (port.name for port in required_inputs(model.graph) if STATE_LIKE.search(port.name.lower()))
    return {name: by_stem[stem] for name in candidates if (stem := _stem(name, OLD)) in by_stem} | dict(stated)
