"""What every page needs of its request."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.responses import HTMLResponse, RedirectResponse

from nodewise.service import access, html
from nodewise.service.address import way_home


def page_router() -> APIRouter:
    return APIRouter(include_in_schema=False, default_response_class=HTMLResponse)


@dataclass(frozen=True)
class Visit:
    request: Request

    @property
    def home(self) -> str:
        return way_home(self.request.scope)

    @property
    def site(self) -> str:
        return str(self.request.base_url)

    def page(self, template: str, status: int = 200, **values: object) -> HTMLResponse:
        signed_in = access.COOKIE in self.request.cookies and self.request.app.state.backend.settings.token is not None
        text = html.render(template, home=self.home, signed_in=signed_in, **values)
        # Going back must show neither jobs as they were, nor anything at all to whoever comes after signing out.
        return HTMLResponse(text, status, {"Cache-Control": "no-store"})

    def go_to(self, path: str = "") -> RedirectResponse:
        return RedirectResponse(self.home + path, 303)


async def _visit(request: Request) -> Visit:
    return Visit(request)


Visiting = Annotated[Visit, Depends(_visit)]
