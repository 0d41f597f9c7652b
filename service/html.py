"""Rendering pages. A page holds its own style and script and loads nothing, so a saved report is complete as it is."""

import base64
import hashlib
import re
import secrets
from importlib import resources
from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined

from nodewise.engine.report.schema import Report
from nodewise.service import digest, figures, repair_lines, report_page


def _own(*names: str) -> str:
    return "".join(
        (resources.files("nodewise.service") / "scripts" / f"{name}.js").read_text("utf-8") for name in names
    )


_DAGRE = (resources.files("netron") / "dagre.js").read_text("utf-8")
# Inline modules cannot import each other, so a page's files are joined into one.
SCRIPTS = {
    "home": _own("elements", "home", "history"),
    "job": _own("job"),
    "compare": _own("elements", "tables"),
    "report": f"// dagre.js is from Netron: MIT licence, copyright Lutz Roeder.\n{_DAGRE}\n"
    + _own("elements", "figures", "tables", "scopes", "graph", "plot", "panel", "names", "report"),
}
_HASHES = " ".join(
    f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in SCRIPTS.values()
)
CONTENT_POLICY = (
    f"default-src 'none'; script-src {_HASHES}; connect-src 'self'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; base-uri 'none'"
)

# Node names, labels and file names are users' text, so everything is escaped.
_templates = Environment(
    loader=PackageLoader("nodewise.service"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def saved_name(report: Report, label: str | None) -> str:
    """What a downloaded report is called, without its suffix."""
    words = (PurePath(report.model.name).stem[:40], (label or "")[:20], report.verdict)
    return re.sub(r"\W+", "-", " ".join(words)).strip("-")


_templates.filters.update(
    figure=figures.figure,
    agreement=figures.agreement,
    decibels=figures.decibels,
    settings=figures.settings,
    in_code=figures.in_code,
)
_templates.globals.update(
    content_policy=CONTENT_POLICY,
    scripts=SCRIPTS,
    new_click=secrets.token_hex,
    saved_name=saved_name,
    digest=digest,
    repair_lines=repair_lines,
)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)


def standalone_report(report: Report, label: str | None = None) -> str:
    page = report_page.prepare(report, {})
    return render("report.html", report=report, job=None, label=label, page=page, standalone=True)
