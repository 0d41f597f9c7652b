"""The one door for outbound HTTP: to addresses that users give, and to our own front end."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import requests
from requests_hardened import Config, Manager
from requests_hardened.ip_filter import InvalidIPAddress

from engine import __version__
from workers.files import CHUNK_BYTES, FileStore, WrongHash
from workers.settings import Settings

TIMEOUT_SECONDS = (3.0, 10.0)  # To connect, and for each read.


class Refused(Exception):
    """The operator's settings forbid this address, so trying again is of no use."""


class Unreachable(Exception):
    """The request failed, and may work later."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def _private(host: str) -> Refused:
    return Refused(f"{host} is a private address. The operator can allow it in NODEWISE_OUTBOUND_HOSTS.")


def vet(url: str, settings: Settings) -> str:
    """Refuse what can be told without the network, and return the host. A host name is judged when it is resolved."""
    try:
        parts = urlsplit(url)
        requests.Request("POST", url).prepare()
    except ValueError as error:
        raise Refused("It is no valid http or https URL.") from error
    host = parts.hostname
    if parts.scheme not in ("http", "https") or not host:
        raise Refused("It is no valid http or https URL.")
    try:
        public = ipaddress.ip_address(host).is_global
    except ValueError:
        public = host != "localhost"
    if not public and not settings.allows_private(host):
        raise _private(host)
    return host


def post(url: str, body: str, headers: Mapping[str, str], settings: Settings) -> int:
    host = vet(url, settings)
    config = Config(
        ip_filter_enable=not settings.allows_private(host),
        ip_filter_allow_loopback_ips=False,
        never_redirect=True,
        default_timeout=TIMEOUT_SECONDS,
        user_agent_override=f"nodewise/{__version__}",
    )
    try:
        with Manager(config).get_session() as session:
            session.trust_env = False  # A proxy would hide the address from the filter, and .netrc holds secrets.
            with session.post(url, data=body.encode(), headers=headers, stream=True) as response:
                status = response.status_code
    except InvalidIPAddress as error:
        raise _private(host) from error
    except requests.RequestException as error:  # Its text repeats the URL, which may hold a secret.
        raise Unreachable(f"{host} could not be reached ({type(error).__name__}).") from error
    if not 200 <= status < 300:
        raise Unreachable(f"{host} answered with status {status}.", status)
    return int(status)


def _front_end(method: str, sha256: str, settings: Settings, body: BinaryIO | None = None) -> requests.Response:
    if settings.server_url is None:
        raise Unreachable("The worker shares no data folder with the front end, and NODEWISE_SERVER_URL is not set.")
    headers = {"Authorization": f"Bearer {settings.token.get_secret_value()}"} if settings.token else {}
    url = f"{settings.server_url.rstrip('/')}/api/v1/files/{sha256}"
    response = requests.request(method, url, data=body, headers=headers, stream=True, timeout=60)
    response.raise_for_status()
    return response


def fetch_upload(sha256: str, files: FileStore, settings: Settings) -> None:
    try:
        with _front_end("GET", sha256, settings) as response:
            files.add(response.iter_content(CHUNK_BYTES), sha256)
    except (requests.RequestException, WrongHash) as error:
        raise Unreachable(f"The worker could not fetch an upload from the front end: {error}") from error


def hand_in(path: Path, settings: Settings) -> None:
    try:
        with path.open("rb") as file:
            _front_end("PUT", path.name, settings, file).close()
    except requests.RequestException as error:
        raise Unreachable(f"The worker could not hand its results to the front end: {error}") from error
