"""Rendering pages. A page holds its own style and script and loads nothing, so a saved report is complete as it is."""

import base64
import hashlib
from collections.abc import Mapping
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined

from nodewise.engine.report.schema import Report
from nodewise.service import figures, report_page
from nodewise.workers.jobs import Job


def _own(*names: str) -> str:
    return "".join(
        (resources.files("nodewise.service") / "scripts" / f"{name}.js").read_text("utf-8") for name in names
    )


_DAGRE = (resources.files("netron") / "dagre.js").read_text("utf-8")
# Inline modules cannot import each other, so a page's files are joined into one.
SCRIPTS = {
    "home": _own("home"),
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
_templates.filters.update(figure=figures.figure, agreement=figures.agreement, settings=figures.settings)
_templates.globals.update(content_policy=CONTENT_POLICY, scripts=SCRIPTS)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)


def report_of_job(report: Report, job: Job, reproductions: Mapping[str, str], home: str) -> str:
    return render("report.html", report=report, job=job, home=home, page=report_page.prepare(report, reproductions))


def standalone_report(report: Report) -> str:
    return render("report.html", report=report, job=None, page=report_page.prepare(report, {}), standalone=True)
