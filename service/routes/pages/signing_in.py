"""Signing in and out."""

import re
import secrets
from typing import Annotated

from fastapi import Form, Response

from nodewise.service import access
from nodewise.service.backend import UsesBackend
from nodewise.service.routes.pages.visit import Visiting, page_router

router = page_router()

# A path below the home page, with any query. Having no dot at the start of a segment, it cannot lead out.
OWN_LINK = re.compile(r"(/[\w-][\w.-]*)*/?(\?[!-~]*)?", re.ASCII)


@router.get(access.SIGN_IN)
def sign_in_page(visit: Visiting) -> Response:
    return visit.page("sign_in.html", error=None)


@router.post(access.SIGN_IN, max_body_size=access.MAX_SIGN_IN_BYTES)
def sign_in(visit: Visiting, backend: UsesBackend, token: Annotated[str, Form()] = "", then: str = "/") -> Response:
    """The form posts to its own address. So `then` arrives here, and the browser carries the fragment on."""
    if not access.is_token(token.strip(), backend.settings):
        return visit.page("sign_in.html", 401, error="That is not the service's token.")
    cookie, response = secrets.token_urlsafe(32), visit.go_to(then.lstrip("/") if OWN_LINK.fullmatch(then) else "")
    _end(visit, backend)
    backend.store.sign_ins.begin(access.cookie_digest(cookie, backend.settings))
    secure = visit.request.headers.get("origin", visit.request.url.scheme).startswith("https")
    # With no path, the browser keeps it for the folder of this page, which is the prefix.
    response.set_cookie(access.COOKIE, cookie, path=None, httponly=True, secure=secure)
    return response


def _end(visit: Visiting, backend: UsesBackend) -> None:
    if backend.settings.token and (cookie := visit.request.cookies.get(access.COOKIE)):
        backend.store.sign_ins.end(access.cookie_digest(cookie, backend.settings))


@router.post(access.SIGN_OUT, max_body_size=access.MAX_SIGN_IN_BYTES)
def sign_out(visit: Visiting, backend: UsesBackend) -> Response:
    """The service forgets the cookie, so a copy of it is of no use either."""
    _end(visit, backend)
    response = visit.go_to(access.SIGN_IN[1:] if backend.settings.token else "")
    response.set_cookie(access.COOKIE, max_age=0, path=None, httponly=True)
    return response
