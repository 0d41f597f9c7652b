"""The front end. It stores uploads and reads Redis; it never opens a model."""

import socket
import sys
from functools import partial
from types import FrameType

import redis
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nodewise.engine import __version__
from nodewise.service import access, openapi
from nodewise.service.backend import Backend
from nodewise.service.protocol import ImpatientProtocol
from nodewise.service.routes import files, health, hooks, jobs, pages, workers
from nodewise.service.routes.pages.visit import Visit
from nodewise.service.waiting import AGAIN_SECONDS
from nodewise.workers import broker, processes, retention
from nodewise.workers.chores import Chore
from nodewise.workers.once import KeyReused
from nodewise.workers.settings import Settings
from nodewise.workers.store import QueueFull

STOP_SECONDS = 3  # For uploads that are under way.
RETRY_AFTER = {"Retry-After": "5"}
EXPECTED = (HTTPException, RequestValidationError, redis.RedisError, OSError, KeyReused, QueueFull, ClientDisconnect)


def _as_http(error: BaseException) -> HTTPException:
    if isinstance(error, HTTPException):  # FastAPI blames the client for any failure while it reads a form.
        return _as_http(error.__cause__) if error.status_code == 400 and isinstance(error.__cause__, OSError) else error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        place = first["loc"][1 if len(first["loc"]) > 1 else 0]
        return HTTPException(422, f"{place}: {first['msg']}.")
    if isinstance(error, KeyReused):
        return HTTPException(409, str(error))
    if isinstance(error, QueueFull):
        return HTTPException(429, str(error), RETRY_AFTER)
    if isinstance(error, redis.OutOfMemoryError):
        return HTTPException(503, "The service's Redis is full. Delete jobs, or give it more memory.", RETRY_AFTER)
    if isinstance(error, redis.ResponseError):
        return HTTPException(503, "The service's Redis refuses to store anything just now.", RETRY_AFTER)
    if isinstance(error, redis.RedisError):
        return HTTPException(503, "The service cannot reach its Redis just now.", RETRY_AFTER)
    if isinstance(error, OSError):
        return HTTPException(507, f"The service cannot store the upload: {error.strerror}.")
    return HTTPException(400, "The request was cut off.")


def _problem(request: Request, error: Exception) -> Response:
    problem = _as_http(error)
    detail = str(problem.detail).encode(errors="replace").decode()  # It may quote half of a surrogate pair.
    if access.wants_page(request):
        page = Visit(request).page("problem.html", problem.status_code, detail=detail)
        page.headers.update(problem.headers or {})
        return page
    return JSONResponse({"detail": detail}, problem.status_code, problem.headers)


def create_app(settings: Settings) -> FastAPI:
    # FastAPI's own documentation pages load scripts from another host.
    app = FastAPI(
        title="nodewise",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        max_body_size=settings.max_upload_bytes,
        generate_unique_id_function=openapi.operation_id,
    )
    openapi.describe_for_generators(app)
    app.state.backend = Backend.of(settings)
    for kind in EXPECTED:
        app.add_exception_handler(kind, _problem)
    routers = [module.router for module in (jobs, files, hooks, workers, health)] + pages.routers
    for router in routers:
        app.include_router(router)
    paths = [route.path for router in routers for route in router.routes if isinstance(route, APIRoute)]
    app.add_middleware(
        access.Gate, settings=settings, sign_ins=app.state.backend.store.sign_ins, paths=[*paths, str(app.openapi_url)]
    )
    return app


def main() -> None:
    processes.start_logging()
    app = create_app(settings := Settings())
    backend: Backend = app.state.backend
    backend.files.mark_as_served()
    processes.allow_many_open_files()  # Each client takes one.
    Chore(partial(retention.tidy, backend.store, backend.files, settings), retention.EVERY_SECONDS)
    Chore(backend.watcher.follow, AGAIN_SECONDS)
    # No request waits for the broker.
    announcer = Chore(partial(broker.announce, backend.store, broker.celery_app(str(settings.redis_url))), None)
    backend.on_queued.append(announcer.nudge)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            backend.watcher.stop()
            super().handle_exit(sig, frame)

    class Protocol(ImpatientProtocol):
        patience_seconds = settings.client_timeout_seconds

    config = uvicorn.Config(
        app, http=Protocol, proxy_headers=False, log_level="warning", timeout_graceful_shutdown=STOP_SECONDS
    )
    Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
