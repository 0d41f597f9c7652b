"""The front end. It stores uploads and reads Redis; it never opens a model."""

import socket
import sys

import redis
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from engine import __version__
from service import access, html
from service.backend import Backend, UsesBackend
from service.routes import files, jobs, pages
from workers.settings import Settings

# Event streams and waiting requests never end by themselves, so a stop waits only this long for open requests.
STOP_SECONDS = 3


def _problem(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, str(error.detail), error.headers
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        status, detail = 422, f"{first['loc'][1 if len(first['loc']) > 1 else 0]}: {first['msg']}."
    elif isinstance(error, redis.RedisError):
        status, detail = 503, "The service cannot reach its Redis just now."
    else:
        status, detail = 507, f"The service cannot store the upload: {getattr(error, 'strerror', error)}."
    if access.is_page(request):
        return HTMLResponse(html.render("problem.html", detail=detail), status, headers)
    return JSONResponse({"detail": detail}, status, headers)


def create_app(settings: Settings) -> FastAPI:
    # FastAPI's own documentation pages load scripts from another host.
    app = FastAPI(
        title="nodewise", version=__version__, docs_url=None, redoc_url=None, max_body_size=settings.max_upload_bytes
    )
    app.state.backend = Backend.of(settings)
    app.add_middleware(access.Gate, settings=settings)
    for kind in (HTTPException, RequestValidationError, redis.RedisError, OSError):
        app.add_exception_handler(kind, _problem)
    for module in (jobs, files, pages):
        app.include_router(module.router)

    @app.get("/healthz", tags=["service"])
    def health(backend: UsesBackend) -> dict[str, str]:
        """200 when jobs can be accepted."""
        backend.store.now()
        return {"status": "ok"}

    return app


if __name__ == "__main__":
    config = uvicorn.Config(create_app(Settings()), log_level="warning", timeout_graceful_shutdown=STOP_SECONDS)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
