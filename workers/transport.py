"""What requests lacks: a deadline for a whole exchange, and the certificate authorities that the machine trusts."""

import contextlib
import os
import socket
import ssl
import threading
from typing import Any, Self

import requests
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPSConnection

CA_BUNDLE = "REQUESTS_CA_BUNDLE"


def trusted() -> ssl.SSLContext:
    """The system's authorities, or those in SSL_CERT_FILE, and those in REQUESTS_CA_BUNDLE. requests adds its own."""
    context = ssl.create_default_context()
    if path := os.environ.get(CA_BUNDLE):
        context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})  # noqa: PTH112
    return context


class Deadline:
    """Shuts the sockets that it watches when the time is up. A timeout for each read would start anew at each byte."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.passed = seconds, False
        self._sockets: list[socket.socket] = []
        self._lock, self._timer = threading.Lock(), threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._pass)
        self._timer.daemon = True

    def __enter__(self) -> Self:
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()

    def watch(self, connected: socket.socket) -> None:
        self._sockets.append(connected.dup())  # TLS takes the original over.
        if self.passed:
            self._pass()

    def _pass(self) -> None:
        self.passed = True
        with self._lock:
            for watched in self._sockets:
                with contextlib.suppress(OSError):
                    watched.shutdown(socket.SHUT_RDWR)


def equip(session: requests.Session, deadline: Deadline | None = None) -> None:
    """Works on the adapters that the session has, so that one that filters addresses goes on doing so."""

    def equip_adapter(adapter: HTTPAdapter) -> None:
        pool_for = adapter.get_connection_with_tls_context

        def equipped_pool(*arguments: Any, **keywords: Any) -> Any:
            pool: Any = pool_for(*arguments, **keywords)

            class Connection(type(pool).ConnectionCls):  # type: ignore[misc]
                def _new_conn(self) -> socket.socket:
                    if isinstance(self, HTTPSConnection):
                        self.ssl_context = trusted()
                    connected: socket.socket = super()._new_conn()
                    if deadline:
                        deadline.watch(connected)
                    return connected

            pool.ConnectionCls = Connection
            return pool

        adapter.get_connection_with_tls_context = equipped_pool  # type: ignore[method-assign]

    for adapter in session.adapters.values():
        assert isinstance(adapter, HTTPAdapter)
        equip_adapter(adapter)
