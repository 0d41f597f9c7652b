"""The address under which a client reached the service, which behind a proxy is not the one that we listen on.

Any peer may state it, since it decides only how the links in its own answer and its own job's webhook are spelt.
"""

import re
from collections.abc import Container
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from nodewise.workers.settings import HOST_PATTERN, PREFIX_PATTERN


def _forwarded(headers: Headers, name: str, pattern: str) -> str:
    """Of several proxies, the first met the client."""
    value = headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()
    return value if re.fullmatch(pattern, value) else ""


def _stated(scope: Scope) -> tuple[str, str, str]:
    headers = Headers(scope=scope)
    scheme = _forwarded(headers, "proto", "https?") or scope["scheme"]
    host = _forwarded(headers, "host", HOST_PATTERN) or headers.get("host", "")
    port = _forwarded(headers, "port", "[0-9]{1,4}|[1-5][0-9]{4}")
    if port not in ("", "80", "443") and not re.search(r":[0-9]+$", host):
        host += f":{port}"
    return scheme, host, _forwarded(headers, "prefix", PREFIX_PATTERN)


def as_reached(scope: Scope, public_url: str | None, own: Container[str]) -> Scope:
    """The request as the client made it. The proxy may have taken the prefix off, or not.

    `own` holds the first segments of our paths.
    """
    scheme, host, prefix = urlsplit(public_url)[:3] if public_url else _stated(scope)
    prefix, path = prefix.rstrip("/"), scope["path"]
    if path.partition("/")[2].partition("/")[0] in own or not f"{path}/".startswith(f"{prefix}/"):
        path = prefix + path
    headers = [(b"host", host.encode("latin-1")), *(entry for entry in scope["headers"] if entry[0] != b"host")]
    return {**scope, "scheme": scheme, "headers": headers, "root_path": prefix, "path": path}


def route_path(scope: Scope) -> str:
    """What the router goes by. In `request.url`, an escaped ? would cut it short."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path


def way_home(scope: Scope) -> str:
    """Pages link to each other from here, and so work under a prefix that nobody has told us of."""
    return "../" * (route_path(scope).count("/") - 1) or "./"
