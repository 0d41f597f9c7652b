"""The manual keeps up with the code."""

import dataclasses
import re

import pytest
import typer

from nodewise.engine.report import schema
from nodewise.service.app import create_app
from nodewise.service.cli.commands import app
from nodewise.workers.jobs import JobView
from nodewise.workers.options import JobOptions
from nodewise.workers.processes import SETTINGS_PREFIX
from nodewise.workers.settings import Settings
from tests.support import operator_table
from tests.support.command import nodewise
from tests.support.models import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_operator_page_is_what_make_docs_writes():
    assert page("operators.md") == operator_table.page()


def test_every_setting_route_and_job_field_is_documented(tmp_path):
    routes = create_app(Settings(data=tmp_path, redis_url="unix:///unused")).openapi()["paths"]
    words = [SETTINGS_PREFIX + name.upper() for name in Settings.model_fields]
    words += [f"`{name}`" for name in (*JobView.model_fields, *vars(JobOptions()))]
    words += [path.replace("job_id", "id") for path in routes]
    assert [word for word in words if word not in page("service.md")] == []


def test_every_option_is_documented():
    commands = typer.main.get_command(app).commands.values()
    options = {name for command in commands for parameter in command.params for name in parameter.opts if "--" in name}
    assert [name for name in options if name not in page("commands.md")] == []


def test_every_report_field_is_documented():
    kinds = [kind for kind in vars(schema).values() if dataclasses.is_dataclass(kind)]
    assert schema.Report in kinds
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    assert [name for name in fields if not re.search(rf'[`".]{name}[`"]', page("report.md"))] == []


def test_links_between_pages_lead_somewhere():
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", path.read_text()):
            assert (path.parent / target).exists(), f"{path.name}: {target}"


@pytest.mark.parametrize("name", ["README.md", "docs/commands.md"])
def test_the_output_shown_begins_as_the_command_does(name):
    call, summary = re.search(r"```console\n\$ nodewise (.*)\n((?:[^`\n].*\n)+)", (ROOT / name).read_text()).groups()
    printed = nodewise(*(ROOT / word if "/" in word else word for word in call.split())).stdout
    assert printed.splitlines()[0].split() == summary.split()
