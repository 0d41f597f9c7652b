"""Parties on loopback that stall or drop connections, and a certificate authority of the tests' own."""

import contextlib
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.service import PATIENCE_SECONDS, need_program, serving


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def sent(url, text):
    """A connection to the service on which this much has been sent."""
    client = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), PATIENCE_SECONDS)
    client.sendall(text.replace("\n", "\r\n").encode())
    return client


def head(method, path, **headers):
    lines = (f"{name.replace('_', '-')}: {value}\n" for name, value in headers.items())
    return f"{method} {path} HTTP/1.1\nHost: localhost\n{''.join(lines)}\n"


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self, talk):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.calls, self.closing, self._talk = self.server_address[1], [], threading.Event(), talk
        self.url = f"http://127.0.0.1:{self.port}/hook"

    def finish_request(self, request, client_address):
        self.calls.append(request)
        with contextlib.suppress(OSError):
            self._talk(self, request)

    def server_close(self):
        self.closing.set()
        super().server_close()


def slow_server(opening=b"", drip=b"", every_seconds=0.1):
    """Answers with `opening`, and then with `drip` again and again, for ever."""

    def talk(server, client):
        client.sendall(opening)
        while not server.closing.wait(every_seconds):
            client.sendall(drip)

    return serving(_Server(talk))


def relay(port):
    """Passes connections on to that port. Those in its list `dropped` go silent, as when a firewall forgets them."""

    def talk(server, client):
        with socket.create_connection(("127.0.0.1", port)) as other:
            while not server.closing.is_set():
                for ready in select.select([client, other], [], [], 1)[0]:
                    if not (data := ready.recv(1 << 16)):
                        return
                    if client not in server.dropped:
                        (other if ready is client else client).sendall(data)

    (server := _Server(talk)).dropped = []
    return serving(server)


@dataclass(frozen=True)
class Certificates:
    authority: Path
    server: Path  # For 127.0.0.1 alone.
    key: Path

    def context(self):
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(self.server, self.key)
        return context


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    new = [need_program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    for arguments in (
        "-subj /CN=authority -keyout authority.key -out authority.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA authority.pem -CAkey authority.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run([*new, *arguments.split()], cwd=folder, check=True, capture_output=True)
    return Certificates(folder / "authority.pem", folder / "server.pem", folder / "server.key")
