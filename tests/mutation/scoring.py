"""Asking nodewise about a mutant, and adding up its answers."""

import collections
import itertools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.mutation.mutants import KINDS, PRECISIONS, class_of, draw_mutant
from tests.support.models import blamed, report_on

VERDICTS = ("pass", "fail", "incomplete", "exception")
MISSES = {
    ("spoilt", "pass"): "false pass",
    ("faithful", "fail"): "false alarm",
    ("faithful", "incomplete"): "faithful but incomplete",
    ("spoilt", "exception"): "exception",
    ("faithful", "exception"): "exception",
}


@dataclass(frozen=True)
class Result:
    seed: int
    description: str
    verdict: str
    summary: str
    located: bool
    redraws: collections.Counter
    hides_a_draw: bool  # The copy draws inside a function, where no trace shows it. No verdict is then right.

    @property
    def miss(self):
        if self.hides_a_draw and self.verdict == "incomplete":
            return None
        return MISSES.get((class_of(self.seed)[1], self.verdict))

    def __str__(self):
        what = f"{' '.join(class_of(self.seed))}: {self.description}"
        return f"{self.seed} {self.miss or 'right'} | {what} | {self.verdict}: {' '.join(self.summary.split())}"


def locates(report, names):
    """Among those that are blamed, or else those that got no verdict. Converters add to a node's name.

    A spoilt node can also lead onnxruntime's optimiser astray, which is a finding of its own.
    """
    nodes = {node for kind, nodes in blamed(report) if kind != "optimizer" for node in nodes}
    nodes = nodes or {node.name for node in report.nodes if node.status == "unchecked"}
    return len(nodes) <= 3 and any(re.search(rf"{re.escape(name)}(?!\d)", node) for name in names for node in nodes)


def score(seed):
    mutant = draw_mutant(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mutant.save(folder)
        try:
            report = report_on(folder / "model.onnx", folder / "inputs.npz", against=folder / "original.onnx")
        except Exception as error:
            answer = "exception", f"{type(error).__name__}: {error}", False
        else:
            answer = report.verdict, report.summary, locates(report, mutant.spoilt_names)
    inner = (node for function in mutant.model.functions for node in function.node)
    hides_a_draw = any(node.op_type.startswith("Random") for node in inner)
    return Result(seed, mutant.description, *answer, mutant.redraws, hides_a_draw)


def tables(results):
    def row(precision, kind, *cells):
        return f"{precision:10}{kind:9}" + "".join(f"{cell:>11}" for cell in cells)

    lines = [row("precision", "kind", *VERDICTS, "misses", "redraws")]
    for group in itertools.product(PRECISIONS, KINDS):
        members = [result for result in results if class_of(result.seed) == group]
        counts = [sum(result.verdict == verdict for result in members) for verdict in VERDICTS]
        misses, redraws = sum(bool(each.miss) for each in members), sum(each.redraws.total() for each in members)
        lines.append(row(*group, *counts, misses, redraws))
    reasons = sum((result.redraws for result in results), collections.Counter())
    lines += ["", f"Drawn again: {reasons.total()}", *(f"{count:7}  {why}" for why, count in reasons.most_common())]
    if located := [result.located for result in results if class_of(result.seed)[1] == "spoilt"]:
        share = f"{sum(located)} of {len(located)} ({sum(located) / len(located):.0%})"
        lines += ["", f"The spoilt node, or one that holds it, is among at most three that are named in {share}."]
    return "\n".join(lines)
