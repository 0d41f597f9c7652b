"""The report as a Python program gets it."""

import html
import io
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from nodewise.engine.errors import InputError, writing
from nodewise.engine.report import schema
from nodewise.service import repair_lines
from nodewise.service.api.checked import Form
from nodewise.service.api.local import rendered
from nodewise.service.terminal import print_report

FORMS: dict[str, Form] = {".json": "report", ".html": "report.html", ".md": "report.md", ".xml": "junit.xml"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(schema.Report):
    """docs/report.md describes its fields."""

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        """So that `assert nodewise.check(...)` can fail."""
        return self.passed

    def __str__(self) -> str:
        print_report(self, repair_lines.lines(self) if self.repair else [], text := io.StringIO())
        return text.getvalue().rstrip()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """The page has its own style and script, which a frame keeps apart from the notebook's."""
        page, style = html.escape(rendered(self, "report.html").decode()), "width:100%;height:40em;border:0"
        frame = f'<iframe sandbox="allow-scripts" title="nodewise report" style="{style}" srcdoc="{page}"></iframe>'
        return f'<pre style="white-space:pre-wrap">{html.escape(str(self).splitlines()[0])}</pre>{frame}'

    def save(self, path: str | PathLike[str]) -> None:
        """As JSON, one page, Markdown or JUnit XML, by the suffix: .json, .html, .md or .xml."""
        if (form := FORMS.get((path := Path(path)).suffix.lower())) is None:
            raise InputError("unwritable", f"Cannot tell the form of {path}. End its name in {', '.join(FORMS)}.")
        with writing(path):
            path.write_bytes(rendered(self, form))
