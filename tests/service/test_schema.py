"""Requests generated from the schema, valid and not. None may end in a server error."""

import json

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.support.service import SECRET, Service, signed


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """With no worker and no listed host, no generated URL is ever called."""
    with Service(tmp_path_factory.mktemp("data"), "--workers", "0", webhook_secret=SECRET) as running:
        yield running


@pytest.fixture(scope="module")
def published(idle):
    return schemathesis.openapi.from_dict(idle.get("/openapi.json").json())


schema = schemathesis.pytest.from_fixture("published")


@schema.parametrize()
@hypothesis.settings(max_examples=25, suppress_health_check=list(hypothesis.HealthCheck))
def test_no_request_ends_in_a_server_error(case, idle):
    options = {}
    if case.query and "wait" in case.query:  # Nothing would end the wait.
        case.query["wait"] = 0
    if "hooks" in case.path:
        body = json.dumps(case.body, default=str)
        case.body, case.media_type = body.encode(), "application/octet-stream"
        options["headers"] = signed(body, "generated")
    case.call_and_validate(idle.url, session=idle.http, checks=[not_a_server_error], **options)
