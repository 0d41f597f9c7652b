"""A report as Markdown, for a job summary or a pull-request comment."""

import re
from collections.abc import Sequence

from nodewise.engine.report.baseline import headline
from nodewise.engine.report.schema import Report
from nodewise.service import digest

LISTED = 10
# With these, a report stays below the 65,536 characters of a GitHub comment, however much has to be escaped.
LINE_BYTES, CELL_BYTES = 800, 200
MARKS = {"pass": "✅ Pass", "fail": "❌ Fail", "incomplete": "⚠️ Incomplete"}

# Code hosts turn these into mentions, links and emoji even when they are escaped, but never inside a code span.
LINKED = re.compile(r"[@#]|:\S|www\.|[!%&$~^][\w\"]|GH-\d", re.IGNORECASE)
# An underscore between letters or digits is no emphasis, and is common in names.
MARKUP = re.compile(r"[\\*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])")
PIECES = re.compile(r"[^\s`|\\]+|.")


def _piece(piece: str) -> str:
    if LINKED.search(piece):
        return f"`{piece}`"
    return MARKUP.sub(r"\\\g<0>", piece).replace("`", "&#96;")


def _text(text: str, limit: int = LINE_BYTES) -> str:
    """Text that renders as itself anywhere but at the start of a line, cut off after `limit` bytes."""
    kept = ""
    for piece in map(_piece, PIECES.findall(digest.printable(text)[: limit + 1])):
        if len((kept + piece).encode()) > limit:
            return f"{kept}…" if kept else f"{_text(text[: limit // 12], limit)}…"
        kept += piece
    return kept


def _items(labelled: Sequence[tuple[str, str]]) -> list[str]:
    more = [f"- … and {len(labelled) - LISTED} more in the full report."] if labelled[LISTED:] else []
    return [f"- **{label}:** {_text(line)}" for label, line in labelled[:LISTED]] + more


def _worst(report: Report) -> list[str]:
    rows = [[_text(cell, CELL_BYTES) for cell in digest.worst_row(node)] for node in digest.worst_nodes(report)]
    head = [column.capitalize() for column in digest.WORST_COLUMNS], ["---", "---", "---", "--:", "--:"]
    return [f"| {' | '.join(row)} |" for row in (*head, *rows)] if rows else []


def _since_the_baseline(report: Report) -> list[list[str]]:
    if report.baseline is None:
        return []
    lead = f"**{_text(headline(report.baseline))}** The baseline is {_text(report.baseline.name, CELL_BYTES)}."
    return [[lead], _items(digest.change_lines(report))]


def markdown(report: Report) -> str:
    summary = report.summary.removeprefix(f"{headline(report.baseline)} ") if report.baseline else report.summary
    blocks = [
        [f"### {MARKS[report.verdict]}: {_text(report.model.name, CELL_BYTES)}"],
        *_since_the_baseline(report),
        [f"**Summary:** {_text(summary)}"],
        _items(digest.finding_lines(report)) + _items([("unchecked", line) for line in digest.unchecked_lines(report)]),
        _worst(report),
        _items([("generation", f"{label}: {line}") for label, line in digest.generation_lines(report)]),
        _items([("output", line) for line in digest.output_lines(report)])
        + _items([("recorded tensors", line) for line in digest.recorded_lines(report)])
        + _items([("not covered", line) for line in digest.coverage_lines(report)])
        + _items([("remark", remark) for remark in report.remarks]),
        [f"Checked by nodewise {_text(f'{report.environment.nodewise}: {digest.environment_line(report)}')}."],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
