"""From the diagnoses of single places to the findings that the user reads."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Finding, Place
from nodewise.engine.report.wording import counted, listed


def with_waivers(diagnoses: Sequence[Diagnosis], waivers: Collection[str]) -> list[Diagnosis]:
    """An error whose kind or one of whose nodes is waived becomes a note. Other places with its cause stay errors."""

    def words(found: Diagnosis) -> set[str]:
        return {found.kind, *found.nodes, *found.shown_at} if found.severity == "error" else set()

    if idle := [word for word in waivers if all(word not in words(found) for found in diagnoses)]:
        remark(f"No fault matches the waiver of {listed(idle)}.")
    kept = [d if words(d).isdisjoint(waivers) else replace(d, severity="note", waived=True) for d in diagnoses]
    return sorted(kept, key=lambda found: found.severity != "error")


def by_cause(diagnoses: Sequence[Diagnosis]) -> list[list[Diagnosis]]:
    groups: dict[object, list[Diagnosis]] = {}
    for number, found in enumerate(diagnoses):
        groups.setdefault((found.kind, found.severity, found.waived, found.cause or number), []).append(found)
    return list(groups.values())


def _when(found: Diagnosis) -> str:
    if found.step is None or (found.severity == "note" and not found.waived):
        return ""
    return f"It arose at step {found.step}." if found.step else "It arose in the first run, at step 0."


def findings_of(diagnoses: Sequence[Diagnosis]) -> list[Finding]:
    findings = []
    for first, *rest in by_cause(diagnoses):
        more = f"The same happens in {counted(len(rest), 'more place', 'more places')}." * bool(rest)
        message = " ".join(filter(None, (f"{first.headline}.", _when(first), more, first.explanation)))
        nodes = list(dict.fromkeys(name for found in (first, *rest) for name in found.nodes))
        faults = [found for found in (first, *rest) if found.severity == "error" or found.waived]
        places = [Place(list(found.nodes), found.headline, found.explanation, found.difference) for found in faults]
        finding = Finding(first.kind, first.severity, nodes, message, list(first.optimizers), first.waived)
        finding = replace(finding, tensors=list(first.tensors), latent=first.latent)
        findings.append(replace(finding, source=first.source, cure=first.cure, places=places, step=first.step))
    return findings
