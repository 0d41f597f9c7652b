"""The one door for outbound HTTP: to addresses that users give, and to our own front end."""

import contextlib
import ipaddress
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import urljoin, urlsplit

import requests
from requests_hardened import Config, Manager
from requests_hardened.ip_filter import InvalidIPAddress
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from nodewise.engine import __version__
from nodewise.workers.files import CHUNK_BYTES, FileStore, WrongHash
from nodewise.workers.settings import Settings
from nodewise.workers.transport import CA_BUNDLE, Deadline, equip

CONNECT_SECONDS, READ_SECONDS = 3.0, 10.0
MAX_REDIRECTS = 5
PORTS = {"http": 80, "https": 443}


class Refused(Exception):
    """The operator's settings forbid this, so trying again is of no use."""


class Unreachable(Exception):
    """The request failed, and may work later."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class Target(NamedTuple):
    host: str
    port: int
    listed: bool  # In NODEWISE_OUTBOUND_HOSTS.


def _private(host: str) -> Refused:
    return Refused(f"{host} is a private address. The operator can allow it in NODEWISE_OUTBOUND_HOSTS.")


def _target(url: str, settings: Settings) -> Target:
    try:
        # Parsers disagree on odd URLs, so the host is read from the form in which the URL will be sent.
        parts = urlsplit(requests.Request("GET", url).prepare().url or "")
        if parts.scheme in PORTS and parts.hostname:
            port = parts.port or PORTS[parts.scheme]
            return Target(parts.hostname, port, settings.lists_host(parts.hostname, port))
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


def _cause(error: Exception) -> str:
    """The error's own text repeats the URL, which may hold a secret."""
    if isinstance(error, requests.exceptions.SSLError) and "unable to get local issuer" in str(error):
        return f"its certificate's authority is unknown; the operator can name it in {CA_BUNDLE}"
    return type(error).__name__


def _require_in_time(deadline: Deadline, host: str) -> None:
    """An answer that the deadline has cut off can look whole."""
    if deadline.passed:
        raise Unreachable(f"{host} took longer than {deadline.seconds:g} seconds.") from None


@contextlib.contextmanager
def _session(target: Target, deadline: Deadline, read_seconds: float | None) -> Iterator[requests.Session]:
    config = Config(
        ip_filter_enable=not target.listed,
        ip_filter_allow_loopback_ips=False,
        never_redirect=True,
        default_timeout=(CONNECT_SECONDS, read_seconds),
        user_agent_override=f"nodewise/{__version__}",
    )
    try:
        with Manager(config).get_session() as session:
            session.trust_env = False  # A proxy would hide the address from the filter, and .netrc holds secrets.
            # Even for a redirect that it does not follow, requests would read the whole body into memory.
            session.get_redirect_target = lambda response: None
            equip(session, deadline)
            yield session
    except InvalidIPAddress:
        raise _private(target.host) from None
    except (requests.RequestException, ValueError) as error:
        _require_in_time(deadline, target.host)
        raise Unreachable(f"{target.host} could not be reached ({_cause(error)}).") from None


def _retry_after(response: requests.Response) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("retry-after", "0"))
    except (InvalidHeader, ValueError):
        return 0


def _success(response: requests.Response, host: str) -> int:
    if not 200 <= (status := response.status_code) < 300:
        raise Unreachable(f"{host} answered with status {status}.", status, _retry_after(response))
    return status


def post(url: str, body: str, headers: Mapping[str, str], settings: Settings) -> int:
    target = vet(url, settings)
    with (
        Deadline(settings.webhook_timeout_seconds) as deadline,
        _session(target, deadline, None) as session,
        session.post(url, data=body.encode(), headers=headers, stream=True) as response,
    ):
        _require_in_time(deadline, target.host)
        return _success(response, target.host)


def _limited(response: requests.Response, deadline: Deadline, host: str, settings: Settings) -> Iterator[bytes]:
    size = 0
    for chunk in response.iter_content(CHUNK_BYTES):
        if (size := size + len(chunk)) > settings.max_upload_bytes:
            raise Refused(f"The file is larger than the limit of {settings.max_upload_bytes:,} bytes.")
        yield chunk
    _require_in_time(deadline, host)


def download(url: str, keep: Callable[[Iterator[bytes]], str], settings: Settings) -> str:
    """Hand the file at a user's URL to `keep`. Each redirect is held to the rule for the first URL."""
    with Deadline(settings.job_timeout_seconds) as deadline:
        for _ in range(MAX_REDIRECTS + 1):
            target = vet_source(url, settings)
            with _session(target, deadline, READ_SECONDS) as session, session.get(url, stream=True) as response:
                if not response.is_redirect:
                    _success(response, target.host)
                    return keep(_limited(response, deadline, target.host, settings))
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
        with requests.Session() as session:
            equip(session)
            with session.request(method, url, data=body, headers=headers, stream=True, timeout=60) as response:
                _success(response, "The worker could not move a file: the front end")
                yield response
    except (requests.RequestException, WrongHash) as error:
        raise Unreachable(f"The worker lost touch with the front end ({_cause(error)}).") from None


def fetch_upload(sha256: str, files: FileStore, settings: Settings) -> None:
    with _front_end("GET", sha256, settings) as response:
        files.add(response.iter_content(CHUNK_BYTES), sha256)


def hand_in(path: Path, settings: Settings) -> None:
    with path.open("rb") as file, _front_end("PUT", path.name, settings, file):
        pass
