"""Who may come in. This is decided before any of a request's body is read."""

import hmac
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlencode, urlsplit

import redis
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nodewise.service.address import as_reached, route_path, way_home
from nodewise.service.html import CONTENT_POLICY
from nodewise.workers.settings import Settings
from nodewise.workers.store.sign_ins import SignIns

COOKIE, SIGN_IN, SIGN_OUT, HOOK = "nodewise", "/sign-in", "/sign-out", "/api/v1/hooks/ci"
MAX_SIGN_IN_BYTES = 1 << 14
HEADERS = {"Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'none'", "X-Content-Type-Options": "nosniff"}


def _same(a: str, b: str) -> bool:
    return hmac.compare_digest(a.encode(), b.encode())


def is_token(offered: str, settings: Settings) -> bool:
    return settings.token is not None and _same(offered, settings.token.get_secret_value())


def cookie_digest(cookie: str, settings: Settings) -> str:
    """What Redis knows a sign-in by. It depends on the token, so a new token signs everyone out."""
    assert settings.token is not None
    return hmac.new(settings.token.get_secret_value().encode(), cookie.encode(), "sha256").hexdigest()


def wants_json(request: Request) -> bool:
    return request.headers.get("accept") == "application/json"


def _is_navigation(request: Request) -> bool:
    """A person who follows a link, which may well lead to a report among the API's routes."""
    return "text/html" in request.headers.get("accept", "")


def wants_page(request: Request) -> bool:
    path = route_path(request.scope)
    is_page = path in ("/", "/jobs", "/series", "/workers", SIGN_IN, SIGN_OUT) or path.startswith("/jobs/")
    return (is_page and not wants_json(request)) or (request.method == "GET" and _is_navigation(request))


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


async def _refusal(request: Request, asked_host: str, settings: Settings, sign_ins: SignIns) -> Response | None:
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
    if path in ("", SIGN_IN, SIGN_OUT, HOOK):
        return None  # The empty path is the prefix alone, which the router sends on to the home page.
    try:
        digest = cookie_digest(request.cookies.get(COOKIE, ""), settings)
        if COOKIE in request.cookies and await run_in_threadpool(sign_ins.holds, digest):
            return None
    except redis.RedisError:
        return JSONResponse({"detail": "The service cannot reach its Redis just now."}, 503, {"Retry-After": "5"})
    if wants_page(request) and _is_navigation(request):
        link = f"{path}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
        then = urlencode({"then": link if request.method == "GET" else "/"})
        return RedirectResponse(f"{way_home(request.scope)}{SIGN_IN[1:]}?{then}", 303)
    detail = "Send the service's token as Authorization: Bearer."
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, sign_ins: SignIns, paths: Iterable[str]) -> None:
        self._sign_ins = sign_ins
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
            refusal = await _refusal(Request(scope), asked_host, self._settings, self._sign_ins)
        await (refusal or self._app)(scope, receive, send_with_headers)
