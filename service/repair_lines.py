"""A report's repair in words, for the terminal and the page."""

from nodewise.engine.report.repair import Accuracy, BudgetSearch, CurvePoint, Edit
from nodewise.engine.report.schema import Report
from nodewise.engine.report.wording import counted


def headline(report: Report) -> str:
    assert report.repair
    source, edits = report.repair.source, counted(len(report.repair.edits), "edit", "edits")
    files = " and ".join(report.repair.written)
    if not files:
        cause = "No edit was found that repairs" if report.verdict == "fail" else "There is no fault to repair in"
        return f"{cause} {source}, so nothing was written."
    if report.verdict == "pass":
        return (
            f"Wrote {files}: {source} with {edits}."
            if report.repair.edits
            else f"Wrote {files}: {source} needs no edit."
        )
    left = "The errors in this report could not be repaired" if report.verdict == "fail" else "Its check has no verdict"
    return f"Wrote {files}: {source} with {edits}. {left}."


def cost(edit: Edit) -> str:
    before, after = (f"{c.milliseconds:.3g} ms" if c.milliseconds else "no run" for c in (edit.before, edit.after))
    return f"{edit.after.bytes - edit.before.bytes:+,} bytes; from {before} to {after}"


def accuracy(figures: Accuracy) -> str:
    kl = "" if figures.kl is None else f", KL {figures.kl:.3g}"
    return f"{figures.snr_db:.1f} dB{kl}, {'within' if figures.meets_budget else 'over'} the budget"


def confirmation(search: BudgetSearch) -> str:
    searched = f"On the inputs of the search: {accuracy(search.chosen.accuracy)}."
    if search.unseen is None:
        return f"{searched} No other inputs could be generated. Give a second sample to confirm it on."
    return f"{searched} On {search.unseen_inputs}, which it did not use: {accuracy(search.unseen)}."


def _point(search: BudgetSearch, point: CurvePoint) -> str:
    kept = f"{point.kept_wide:>{len(str(search.candidates))}} of {search.candidates} wide"
    return f"{kept}, {point.bytes:,} bytes, {accuracy(point.accuracy)}{' (chosen)' * (point == search.chosen)}"


def lines(report: Report) -> list[str]:
    assert report.repair
    search = report.repair.search
    return [
        *(f"edit: {edit.description} Cost: {cost(edit)}." for edit in report.repair.edits),
        *(f"proof: {proof}" for proof in report.repair.proofs),
        *(
            [f"accuracy: {confirmation(search)}", *(f"curve: {_point(search, p)}" for p in search.curve)]
            if search
            else []
        ),
        headline(report),
    ]
