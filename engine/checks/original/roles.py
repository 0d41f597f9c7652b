"""A transformer's lossy regions by block and by role, as far as the names tell."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nodewise.engine.ir.graph import Node

BLOCK = re.compile(r"(?<![a-z])(?:layers?|h|blocks?)[._/](\d+)")
ROLES = {
    "attention": re.compile(r"attn|attention"),
    "MLP": re.compile(r"mlp|ffn|feed_?forward|fc[12]|intermediate|densereludense|\d[./]output[./]"),
    "embedding": re.compile(r"embed|wte|wpe"),
    "head": re.compile(r"lm_head|proj_out|logits"),
}
NAMED_BLOCKS = 3


def block_and_role(nodes: Iterable[Node]) -> tuple[int | None, str | None]:
    """The first node's own name counts most, and then those of its weights."""
    names = [name.lower() for node in nodes for name in (node.name, *node.reads[1:], *node.writes)]
    block = next((int(found[1]) for name in names if (found := BLOCK.search(name))), None)
    return block, next((role for name in names for role, mark in ROLES.items() if mark.search(name)), None)


def grouped(places: Sequence[tuple[int | None, str | None]], shares: Sequence[float]) -> str:
    """Empty unless the model has several blocks."""
    blocks, roles, total = defaultdict[int | None, float](float), defaultdict[str, float](float), sum(shares)
    for (block, role), share in zip(places, shares, strict=True):
        roles[role or "others"] += share
        blocks[block] += share
    blocks.pop(None, None)
    if len(blocks) < 2 or not total:
        return ""
    by_role = ", ".join(f"{role} {roles[role] / total:.0%}" for role in sorted(roles, key=lambda role: -roles[role]))
    worst = sorted(blocks, key=lambda block: -blocks[block])[:NAMED_BLOCKS]
    by_block = ", ".join(f"block {block} {blocks[block] / total:.0%}" for block in worst)
    return f"By role, the loss is in: {by_role}. Of the {len(blocks)} blocks, most is in: {by_block}. "
