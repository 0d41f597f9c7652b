"""Requests that schemathesis generates from the schema, valid and not. None may end in a server error."""

import json

import hypothesis
import schemathesis
from hypothesis import strategies
from schemathesis import GenerationMode

from tests.support.service import SECRET, Service, signed

SUBMIT = "POST /api/v1/jobs"


def statuses_of(service, operation):
    seen, job = set(), service.submit(wait=0).json()
    service.request("DELETE", f"/api/v1/jobs/{job['id']}")  # Cancelled, so that its events end.

    examples = 30 if operation.body or operation.query else 8  # The rest take only an id or a hash.

    @hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(
        strategies.one_of([operation.as_strategy(mode) for mode in GenerationMode]), strategies.booleans()
    )
    def send(case, plausible):
        headers = None
        # Chance alone would name no job and no file, and so never get past the first check.
        if plausible and "{job_id}" in case.path:
            case.path_parameters = {"job_id": job["id"]}
        if plausible and operation.label == SUBMIT and isinstance(case.body, dict):
            model = f"sha256:{job['model']['sha256']}/{case.body.get('model')}.onnx"
            case.body = {"model": model, "label": case.body.get("label", "")}
        if case.query and "wait" in case.query:  # Nothing would end the wait.
            case.query["wait"] = 0
        if "hooks" in case.path:
            body = json.dumps(case.body, default=str)
            case.body, case.media_type, headers = body.encode(), "application/octet-stream", signed(body, "generated")
        response = case.call(service.url, session=service.http, headers=headers)
        assert response.status_code < 500, case.as_curl_command()
        seen.add(response.status_code)

    send()
    return seen


def test_no_generated_request_ends_in_a_server_error(tmp_path):
    # With no worker and no listed host, no generated URL is ever called.
    with Service(tmp_path, "--workers", "0", webhook_secret=SECRET) as service:
        schema = schemathesis.openapi.from_dict(service.get("/openapi.json").json())
        operations = [result.ok() for result in schema.get_all_operations()]
        seen = {operation.label: statuses_of(service, operation) for operation in operations}
    assert {202, 422} <= seen[SUBMIT]
    assert seen["POST /api/v1/hooks/ci"] - {413} == {422}  # The signature held, so the body was what got tested.
