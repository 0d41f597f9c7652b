"""Who may come in. This is decided before any of a request's body is read."""

import hmac
import ipaddress
from urllib.parse import urlencode, urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
    return request.url.path in ("/", "/jobs", SIGN_IN) or request.url.path.startswith("/jobs/")


def _names_loopback(request: Request) -> bool:
    """Reads the header itself: for a name that it finds odd, Starlette puts in the address that we listen on."""
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refusal(request: Request, settings: Settings) -> Response | None:
    path = request.scope["path"]  # What the router goes by. In `request.url`, an escaped ? would cut it short.
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    if path == "/healthz" or (scheme.lower() == "bearer" and is_token(bearer.strip(), settings)):
        return None
    # A page of another site can make a browser post here, or point its own name at the loopback address.
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != request.headers.get("host"):
        return JSONResponse({"detail": "Requests from another site's pages are refused."}, 403)
    if settings.token is None:
        if _names_loopback(request):
            return None
        return JSONResponse({"detail": "Without NODEWISE_TOKEN, the service answers only as localhost."}, 403)
    if path in (SIGN_IN, HOOK) or _same(request.cookies.get(COOKIE, ""), cookie_value(settings)):
        return None
    if is_page(request) and "text/html" in request.headers.get("accept", ""):
        return RedirectResponse(f"{SIGN_IN}?{urlencode({'then': request.url.path})}", 303)
    detail = "Send the service's token as Authorization: Bearer."
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        refusal = _refusal(Request(scope), self._settings) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)
