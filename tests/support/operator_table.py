"""Prints docs/operators.md from the table of operators. `make docs` runs it."""

import textwrap

import onnx

from nodewise.engine.cntk.v2.reader import OPERATORS as CNTK_OPERATORS
from nodewise.engine.ir.graph import CNTK_DOMAIN
from nodewise.engine.ops.registry import NEWEST_OPSET, OPERATORS

INTRODUCTION = f"""# Operators

`make docs` writes this page from the code. A node whose operator, opset or attribute the engine lacks is `unchecked`,
with the reason, and the rest of the model is still checked. An operator holds from its first opset up to opset
{NEWEST_OPSET}, unless a later first opset is given in brackets.
"""


def _paragraph(names):
    return textwrap.fill(", ".join(sorted(names, key=str.lower)) or "None", 120) + "."


def _section(title, present, absent):
    missing = f"\n\nMissing ({len(absent)}):\n\n{_paragraph(absent)}" if absent else ""
    return f"\n## {title}\n\nPresent ({len(present)}):\n\n{_paragraph(present)}{missing}\n"


def page():
    first = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        key = schema.domain, schema.name
        first[key] = min(first.get(key, schema.since_version), schema.since_version)
    text = INTRODUCTION
    for domain in sorted({domain for domain, _ in OPERATORS} - {CNTK_DOMAIN}):
        ours = {name: min(v.since for v in versions) for (d, name), versions in OPERATORS.items() if d == domain}
        present = [
            name if since <= first.get((domain, name), since) else f"{name}({since})" for name, since in ours.items()
        ]
        text += _section(domain or "ONNX", present, [name for d, name in first if d == domain and name not in ours])
    cntk = {name for domain, name in OPERATORS if domain == CNTK_DOMAIN} | {"Combine"}
    return text + _section("CNTK", cntk, set(CNTK_OPERATORS) - cntk)


if __name__ == "__main__":
    print(page(), end="")
