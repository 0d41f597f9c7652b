"""Who may come in. This is decided before any of a request's body is read."""

import hmac
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlencode, urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nodewise.service.address import as_reached, route_path, way_home
from nodewise.service.html import CONTENT_POLICY
from nodewise.workers.settings import Settings

COOKIE, SIGN_IN, HOOK = "nodewise", "/sign-in", "/api/v1/hooks/ci"
MAX_SIGN_IN_BYTES = 1 << 14
HEADERS = {"Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'none'", "X-Content-Type-Options": "nosniff"}


def _same(a: str, b: str) -> bool:
    return hmac.compare_digest(a.encode(), b.encode())


def is_token(offered: str, settings: Settings) -> bool:
    return settings.token is not None and _same(offered, settings.token.get_secret_value())


def cookie_value(settings: Settings) -> str:
    """Derived from the token, so that the browser never stores that, and a new token signs everyone out."""
    assert settings.token is not None
    return hmac.new(settings.token.get_secret_value().encode(), b"sign-in", "sha256").hexdigest()


def is_page(request: Request) -> bool:
    path = route_path(request.scope)
    return path in ("/", "/jobs", "/workers", SIGN_IN) or path.startswith("/jobs/")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _from_elsewhere(request: Request, asked_host: str, settings: Settings) -> bool:
    """A page of another site can make a browser post here, or point its own name at the loopback address."""
    if (origin := request.headers.get("origin")) is None:
        return False
    host = origin.partition("://")[2]
    if not (settings.token or settings.public_url or _is_loopback(host)):
        return True
    relation = request.headers.get("sec-fetch-site")  # The browser knows, whatever a proxy has done to the Host.
    if relation and (relation != "same-origin" or settings.token):
        return relation != "same-origin"
    # Proxies often pass the Host on without its port.
    return not {host, re.sub(r":[0-9]+$", "", host)} & {asked_host, request.headers["host"]} - {""}


def _refusal(request: Request, asked_host: str, settings: Settings) -> Response | None:
    """`asked_host` is the Host header as it arrived."""
    path = route_path(request.scope)
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    if path == "/healthz" or (scheme.lower() == "bearer" and is_token(bearer.strip(), settings)):
        return None
    if _from_elsewhere(request, asked_host, settings):
        detail = "Requests from another site's pages are refused. Behind a proxy, set NODEWISE_PUBLIC_URL."
        return JSONResponse({"detail": detail}, 403)
    if settings.token is None:
        if _is_loopback(asked_host):
            return None
        return JSONResponse({"detail": "Without NODEWISE_TOKEN, the service answers only as localhost."}, 403)
    if path in ("", SIGN_IN, HOOK) or _same(request.cookies.get(COOKIE, ""), cookie_value(settings)):
        return None  # The empty path is the prefix alone, which the router sends on to the home page.
    if is_page(request) and "text/html" in request.headers.get("accept", ""):
        then = urlencode({"then": request.url.path.removeprefix(request.scope["root_path"])})
        return RedirectResponse(f"{way_home(request.scope)}{SIGN_IN[1:]}?{then}", 303)
    detail = "Send the service's token as Authorization: Bearer."
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, paths: Iterable[str]) -> None:
        self._app, self._settings, self._own = app, settings, {path.split("/")[1] for path in paths}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        refusal = None
        if scope["type"] == "http":
            asked_host = Headers(scope=scope).get("host", "")
            scope = as_reached(scope, self._settings.public_url, self._own)
            refusal = _refusal(Request(scope), asked_host, self._settings)
        await (refusal or self._app)(scope, receive, send_with_headers)
