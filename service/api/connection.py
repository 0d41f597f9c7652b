"""HTTP to a nodewise service. Whatever goes wrong ends the command with one message."""

import os
import time
from typing import Any
from urllib.parse import urlsplit

import requests

from nodewise.engine import __version__
from nodewise.engine.errors import InputError, NodewiseError

TIMEOUT_SECONDS = (10.0, 120.0)  # To connect, and for each read.
# Jobs outlast a restart of the service, so one that has answered before gets this long to come back.
PATIENCE_SECONDS, RETRY_SECONDS = 60.0, 1.0
RESTARTING = (502, 503, 504)
WRONG_CALL = (400, 401, 403, 422)


def _vetted(url: str) -> str:
    try:
        requests.Request("GET", url).prepare()
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and not (parts.query or parts.fragment or "@" in parts.netloc):
            return url.rstrip("/")
    except ValueError:
        pass
    raise InputError("wrong_options", "--server is not of the form http://HOST:PORT or https://HOST/PATH.")


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or error).rstrip(".")


class Connection:
    def __init__(self, url: str) -> None:
        self.url, self._token = _vetted(url), os.environ.get("NODEWISE_TOKEN", "").strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise InputError("wrong_setting", "NODEWISE_TOKEN holds characters that a header cannot carry.")
        self._session, self._has_answered = requests.Session(), False
        self._session.headers["User-Agent"] = f"nodewise/{__version__}"
        self._session.auth = self._sign  # A plain header would give way to an entry in .netrc.

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def once(self, method: str, path: str, **options: Any) -> requests.Response:
        options.setdefault("timeout", TIMEOUT_SECONDS)
        return self._session.request(method, f"{self.url}/api/v1/{path}", allow_redirects=False, **options)

    def call(self, method: str, path: str, *, may_be_absent: bool = False, **options: Any) -> requests.Response:
        """The request must be safe to repeat."""
        response = self._patiently(method, path, options)
        if 200 <= response.status_code < 300 or (may_be_absent and response.status_code == 404):
            return response
        # The answer to HEAD has no body, and so no reason.
        raise self._refusal(self._patiently("GET", path, {"stream": True}) if method == "HEAD" else response)

    def _patiently(self, method: str, path: str, options: dict[str, Any]) -> requests.Response:
        failing_since = None
        while True:
            try:
                response = self.once(method, path, **options)
                if response.status_code not in RESTARTING:
                    self._has_answered = True
                    return response
                failure = self._refusal(response)
            except OSError as error:  # The errors of requests are among these.
                failure = NodewiseError("transfer", f"Cannot reach the server at {self.url}: {_root_cause(error)}.")
            failing_since = failing_since or time.monotonic()
            if not self._has_answered or time.monotonic() - failing_since > PATIENCE_SECONDS:
                raise failure
            time.sleep(RETRY_SECONDS)

    def _refusal(self, response: requests.Response) -> NodewiseError:
        status = response.status_code
        if status == 401:
            detail = "NODEWISE_TOKEN is not its token." if self._token else "Set NODEWISE_TOKEN to its token."
        elif response.is_redirect:
            detail = f"It redirects to {response.headers['location']}. Give --server the final address."
        else:
            try:
                detail = str(response.json()["detail"])
            except (ValueError, LookupError, TypeError):  # A proxy's own page.
                detail = f"{response.reason}."
        message = f"The server at {self.url} answered {status}. {detail}"
        return InputError("refused", message) if status in WRONG_CALL else NodewiseError("transfer", message)
