"""/openapi.json, as client generators need it. FastAPI's own gives them no file to upload, and no way to sign in."""

from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute

Schema = dict[str, Any]

FILE = {"type": "string", "format": "binary"}
PROBLEM = {"type": "object", "title": "Problem", "properties": {"detail": {"type": "string"}}, "required": ["detail"]}
REFUSAL = {
    "description": "The request is refused, and `detail` says why.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
}
# What the routes give that FastAPI knows no type of, by operation.
ANSWERS = {
    "get_report_markdown": {"text/markdown": {"schema": {"type": "string"}}},
    "get_report_junit": {"application/xml": {"schema": FILE}},
    "get_converted_model": {"application/octet-stream": {"schema": FILE}},
    "get_bundle": {"application/zip": {"schema": FILE}},
    "get_file": {"application/octet-stream": {"schema": FILE}},
    "job_events": {"text/event-stream": {"schema": {"type": "string"}}},  # Its `itemSchema` is not in OpenAPI 3.1.
}
WITHOUT_TOKEN = ("health", "start_job_by_hook")


def operation_id(route: APIRoute) -> str:
    """Generators name a client's methods so."""
    return route.name


def describe_for_generators(app: FastAPI) -> None:
    own = app.openapi

    def schema() -> Schema:
        return app.openapi_schema or _mended(own())

    app.openapi = schema  # type: ignore[method-assign]


def _mended(schema: Schema) -> Schema:
    """In place, since the application keeps it."""
    types = schema["components"]["schemas"]
    for name in ("HTTPValidationError", "ValidationError"):  # The service words those as it does any refusal.
        types.pop(name, None)
    types["Problem"] = PROBLEM
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for operation in (operation for path in schema["paths"].values() for operation in path.values()):
        answers = operation["responses"]
        answers.pop("422", None)
        answers["4XX"] = REFUSAL
        if operation["operationId"] in ANSWERS:
            answers["200"]["content"] = ANSWERS[operation["operationId"]]
        if operation["operationId"] not in WITHOUT_TOKEN:
            operation["security"] = [{"token": []}, {}]
        if form := operation.get("requestBody", {}).get("content", {}).get("multipart/form-data"):
            fields = types[form["schema"]["$ref"].rpartition("/")[2]]["properties"]
            fields |= {name: _as_file(field) for name, field in fields.items()}
    return schema


def _as_file(field: Schema) -> Schema:
    """A file field also takes the name of a file that the service holds. Offered both, a generator sends neither."""
    for choice in field.get("anyOf", ()):
        words = {key: value for key, value in field.items() if key != "anyOf"}
        if choice.get("format") == "binary":
            return words | FILE
        if choice.get("type") == "array" and _as_file(choice["items"]) == FILE:
            return words | {"type": "array", "items": FILE}
    return field
