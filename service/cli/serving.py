"""`serve` and `worker`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nodewise.engine.errors import InputError, writing

if TYPE_CHECKING:
    from nodewise.workers.settings import Settings

DataOption = Annotated[Path | None, Option(metavar="DIR", help="The data folder. [default: nodewise-data]")]


def _settings(data: Path | None) -> "Settings":
    if os.name != "posix":
        raise InputError("wrong_platform", "The service runs on Linux and macOS. Here, use docker-compose.yml.")
    from pydantic import ValidationError

    from nodewise.workers.processes import SETTINGS_PREFIX
    from nodewise.workers.settings import Settings

    if (bundle := os.environ.get("REQUESTS_CA_BUNDLE")) and not os.access(bundle, os.R_OK):
        raise InputError("wrong_setting", f"REQUESTS_CA_BUNDLE is wrong: {bundle} cannot be read.")
    try:
        return Settings(data=data) if data else Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        name = SETTINGS_PREFIX + str(problem["loc"][0]).upper()
        raise InputError("wrong_setting", f"{name} is wrong: {cause}.") from None


def serve(
    host: Annotated[str, Option(help="Beyond loopback, NODEWISE_TOKEN must be set.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    data: DataOption = None,
    workers: Annotated[int | None, Option(min=0, help="[default: one for each GPU, else one]")] = None,
) -> None:
    """Run the whole service: front end, workers and, unless NODEWISE_REDIS_URL is set, its own Redis."""
    settings = _settings(data)
    from nodewise.service import supervisor

    with writing(settings.data):
        supervisor.serve(settings, host, port, workers)


def worker(data: DataOption = None) -> None:
    """Run one more worker for the service at NODEWISE_REDIS_URL."""
    settings = _settings(data)
    if settings.redis_url is None:
        raise InputError(
            "wrong_setting", "Set NODEWISE_REDIS_URL to the Redis of the service that is to get this worker."
        )
    from nodewise.service.supervisor import prepare_redis
    from nodewise.workers.main import run_worker
    from nodewise.workers.processes import start_logging

    start_logging()
    prepare_redis(settings.redis_url)
    with writing(settings.data):
        run_worker(settings)
