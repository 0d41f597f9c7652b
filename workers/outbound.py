"""The one door for outbound HTTP: to addresses that users give, and to our own front end."""

import contextlib
import ipaddress
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import urljoin, urlsplit

import requests
from requests_hardened import Config, Manager
from requests_hardened.ip_filter import InvalidIPAddress

from nodewise.engine import __version__
from nodewise.workers.files import CHUNK_BYTES, FileStore, WrongHash
from nodewise.workers.settings import Settings

TIMEOUT_SECONDS = (3.0, 10.0)  # To connect, and for each read.
MAX_REDIRECTS = 5
PORTS = {"http": 80, "https": 443}


class Refused(Exception):
    """The operator's settings forbid this, so trying again is of no use."""


class Unreachable(Exception):
    """The request failed, and may work later."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Target(NamedTuple):
    host: str
    listed: bool  # In NODEWISE_OUTBOUND_HOSTS.


def _private(host: str) -> Refused:
    return Refused(f"{host} is a private address. The operator can allow it in NODEWISE_OUTBOUND_HOSTS.")


def _target(url: str, settings: Settings) -> Target:
    try:
        # Parsers disagree on odd URLs, so the host is read from the form in which the URL will be sent.
        parts = urlsplit(requests.Request("GET", url).prepare().url or "")
        if parts.scheme in PORTS and parts.hostname:
            return Target(parts.hostname, settings.lists_host(parts.hostname, parts.port or PORTS[parts.scheme]))
    except ValueError:
        pass
    raise Refused("It is no valid http or https URL.")


def vet(url: str, settings: Settings) -> Target:
    """Refuse a webhook's URL for what can be told without the network. A host name is judged when it is resolved."""
    target = _target(url, settings)
    try:
        public = ipaddress.ip_address(target.host).is_global
    except ValueError:
        public = target.host != "localhost"
    if not public and not target.listed:
        raise _private(target.host)
    return target


def vet_source(url: str, settings: Settings) -> Target:
    """Files come only from listed hosts, public or not."""
    if not (target := _target(url, settings)).listed:
        raise Refused(
            f"Files are not fetched from {target.host}. The operator can allow it in NODEWISE_OUTBOUND_HOSTS."
        )
    return target


@contextlib.contextmanager
def _session(target: Target) -> Iterator[requests.Session]:
    config = Config(
        ip_filter_enable=not target.listed,
        ip_filter_allow_loopback_ips=False,
        never_redirect=True,
        default_timeout=TIMEOUT_SECONDS,
        user_agent_override=f"nodewise/{__version__}",
    )
    try:
        with Manager(config).get_session() as session:
            session.trust_env = False  # A proxy would hide the address from the filter, and .netrc holds secrets.
            yield session
    except InvalidIPAddress:
        raise _private(target.host) from None
    except (requests.RequestException, ValueError) as error:  # Its text repeats the URL, which may hold a secret.
        raise Unreachable(f"{target.host} could not be reached ({type(error).__name__}).") from None


def _success(response: requests.Response, host: str) -> int:
    if not 200 <= (status := response.status_code) < 300:
        raise Unreachable(f"{host} answered with status {status}.", status)
    return status


def post(url: str, body: str, headers: Mapping[str, str], settings: Settings) -> int:
    target = vet(url, settings)
    with _session(target) as session, session.post(url, data=body.encode(), headers=headers, stream=True) as response:
        return _success(response, target.host)


def _limited(response: requests.Response, settings: Settings) -> Iterator[bytes]:
    size, deadline = 0, time.monotonic() + settings.job_timeout_seconds
    for chunk in response.iter_content(CHUNK_BYTES):
        if (size := size + len(chunk)) > settings.max_upload_bytes:
            raise Refused(f"The file is larger than the limit of {settings.max_upload_bytes:,} bytes.")
        if time.monotonic() > deadline:
            raise Unreachable("The download reached the time limit of a job.")
        yield chunk


def download(url: str, sha256: str | None, files: FileStore, settings: Settings) -> str:
    """Store the file at a user's URL, and give its hash. Each redirect is held to the rule for the first URL."""
    for _ in range(MAX_REDIRECTS + 1):
        target = vet_source(url, settings)
        with _session(target) as session, session.get(url, stream=True) as response:
            if not response.is_redirect:
                _success(response, target.host)
                return files.add(_limited(response, settings), sha256)
            url = urljoin(url, response.headers["location"])
    raise Refused(f"It redirects more than {MAX_REDIRECTS} times.")


@contextlib.contextmanager
def _front_end(
    method: str, sha256: str, settings: Settings, body: BinaryIO | None = None
) -> Iterator[requests.Response]:
    if settings.server_url is None:
        raise Refused("An upload is not in the worker's data folder, and NODEWISE_SERVER_URL is not set.")
    headers = {"Authorization": f"Bearer {settings.token.get_secret_value()}"} if settings.token else {}
    url = f"{settings.server_url.rstrip('/')}/api/v1/files/{sha256}"
    try:
        with requests.request(method, url, data=body, headers=headers, stream=True, timeout=60) as response:
            _success(response, "The worker could not move a file: the front end")
            yield response
    except (requests.RequestException, WrongHash) as error:  # Its text may repeat the URL or the token.
        raise Unreachable(f"The worker lost touch with the front end ({type(error).__name__}).") from None


def fetch_upload(sha256: str, files: FileStore, settings: Settings) -> None:
    with _front_end("GET", sha256, settings) as response:
        files.add(response.iter_content(CHUNK_BYTES), sha256)


def hand_in(path: Path, settings: Settings) -> None:
    with path.open("rb") as file, _front_end("PUT", path.name, settings, file):
        pass
