"""Rendering pages. They hold no script and load nothing, so a saved report is complete as it is."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from engine.report import Report
from service import figures

CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'"

# Node names, labels and file names are users' text, so everything is escaped.
_templates = Environment(
    loader=PackageLoader("service"), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters.update(
    figure=figures.figure, agreement=figures.agreement, needing_attention=figures.needing_attention
)
_templates.globals["content_policy"] = CONTENT_POLICY


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)


def standalone_report(report: Report) -> str:
    return render("report.html", report=report, job=None, standalone=True)
