"""Behind nginx, with TLS and a path prefix. It calls from another address, as a proxy on another host does."""

import os
import re
import socket
import subprocess
import sys

import pytest
import requests
from playwright.sync_api import expect

from nodewise.service.address import as_reached
from tests.support import browser as browsing
from tests.support.command import nodewise
from tests.support.models import ROOT, TINY, TINY_INPUTS
from tests.support.network import free_port
from tests.support.service import SECRET, Service, eventually, need_program

browser = browsing.browser

(DOCUMENTED,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/service.md").read_text(), re.DOTALL)
CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate {certificates.server}; ssl_certificate_key {certificates.key};
        proxy_bind {source};
        {documented}
        location /bare/ {{ proxy_pass {service}/; }}
        location /portless/ {{ proxy_pass {service}/; proxy_set_header Host $host; }}
        location /stated/here {{ proxy_pass {stated}; }}
    }}
}}
"""


@pytest.fixture(scope="module")
def proxied(tmp_path_factory, certificates):
    """The proxy's address, and a client that trusts it."""
    nginx, folder, port = need_program("nginx", "/usr/sbin/nginx"), tmp_path_factory.mktemp("proxy"), free_port()
    url, settings = f"https://127.0.0.1:{port}", {"token": "sesame", "outbound_hosts": "127.0.0.1"}
    with (
        Service(folder / "data", webhook_secret=SECRET, **settings) as service,
        Service(folder / "stated", "--workers", "0", public_url=f"{url}/stated/here/", **settings) as stated,
        requests.Session() as client,
    ):
        (folder / "nginx.conf").write_text(
            CONFIGURATION.format(
                port=port,
                certificates=certificates,
                source="127.0.0.2" if sys.platform == "linux" else "127.0.0.1",
                documented=DOCUMENTED.replace("http://10.0.0.5:8000", service.url),
                service=service.url,
                stated=stated.url,
            )
        )
        client.trust_env, client.verify = False, os.fspath(certificates.authority)
        client.headers["Authorization"] = "Bearer sesame"
        with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
            try:
                with socket.socket() as probe:
                    eventually(lambda: probe.connect_ex(("127.0.0.1", port)) == 0)
                yield url, client
            finally:
                proxy.terminate()


@pytest.mark.parametrize("prefix", ["nodewise", "stated/here"])
def test_every_link_leads_through_the_proxy(proxied, prefix):
    site, client = f"{proxied[0]}/{prefix}", proxied[1]
    first, second = (client.post(f"{site}/api/v1/jobs", files={"model": TINY.read_bytes()}) for _ in range(2))
    job = second.json()
    assert second.headers["Location"] == f"{site}/api/v1/jobs/{job['id']}"
    assert job["page_url"] == f"{site}/jobs/{job['id']}"
    following = client.get(f"{site}/api/v1/jobs?limit=1").json()["next"]
    assert client.get(following).json()["jobs"][0]["id"] == first.json()["id"]
    assert client.get(f"{site}/api/v1/jobs/").url == f"{site}/api/v1/jobs"
    assert client.get(site).url == f"{site}/"
    assert client.get(f"{site}/openapi.json").json()["servers"] == [{"url": f"/{prefix}"}]
    answers = [client.get(site + path, headers={"Authorization": None}) for path in ("/healthz", "/metrics")]
    assert [answer.status_code for answer in answers] == [200, 401]


def test_the_command_checks_through_the_proxy_and_the_webhook_links_there(proxied, receiver):
    site, client = f"{proxied[0]}/nodewise", proxied[1]
    options = ["--server", site, "--webhook-url", receiver.url]
    done = nodewise("check", TINY, TINY_INPUTS, *options, NODEWISE_TOKEN="sesame", REQUESTS_CA_BUNDLE=client.verify)
    assert done.returncode == 0, done.stderr
    assert f'"report_url": "{site}/api/v1/jobs/'.encode() in receiver.next()[0]


@pytest.mark.parametrize("prefix", ["nodewise", "portless"])
def test_a_browser_signs_in_uploads_and_finds_every_page(proxied, browser, prefix):
    site, client = f"{proxied[0]}/{prefix}", proxied[1]
    with browser.new_context(ignore_https_errors=True) as context:  # It does not know the tests' authority.
        (page := context.new_page()).goto(f"{site}/workers")
        page.fill("[name=token]", "sesame")
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("h1")).to_have_text("Workers")
        assert [(cookie["secure"], cookie["path"]) for cookie in context.cookies()] == [(True, f"/{prefix}")]
        page.get_by_role("link", name="nodewise").click()
        targets = "all => all.map(each => each.href ?? each.action)"
        page.set_input_files("[name=model]", TINY)
        links = page.locator("a[href], form").evaluate_all(targets)
        page.get_by_role("button", name="Check").click()
        expect(page.locator("#verdict")).to_contain_text("All 6 nodes are right")
        links += page.locator("a[href]").evaluate_all(targets)
    assert [link for link in links if not link.startswith(f"{site}/")] == []
    assert client.get(next(link for link in links if link.endswith("/report"))).json()["verdict"] == "pass"


@pytest.mark.parametrize("prefix", ["nodewise", "portless", "stated/here"])
def test_sign_in_takes_the_proxys_origin_and_no_other(proxied, prefix):
    url, client = proxied

    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"Authorization": None}
        where = f"{url}/{prefix}/sign-in"
        return client.post(where, {"token": "sesame"}, headers=headers, allow_redirects=False).status_code

    assert status(Origin=url) == 303
    assert status(Origin="https://elsewhere.example") == status(Origin="null") == 403
    assert status(Origin="https://127.0.0.1:1", Sec_Fetch_Site="same-site") == 403
    client.cookies.clear()


def test_a_browsers_word_is_enough_behind_a_proxy_that_replaces_the_host(proxied):
    url, client = proxied
    headers = {"Origin": url, "Sec-Fetch-Site": "same-origin", "Authorization": None}
    answer = client.post(f"{url}/bare/sign-in", {"token": "sesame"}, headers=headers)
    client.cookies.clear()
    assert (answer.status_code, answer.url) == (200, f"{url}/bare/")


@pytest.mark.parametrize("prefix", ["//elsewhere.example", "/a/../b", '/"><b>', "a"])
def test_a_prefix_that_is_no_plain_path_is_ignored(prefix):
    scope = {"scheme": "http", "path": "/jobs", "headers": [(b"x-forwarded-prefix", prefix.encode())]}
    assert as_reached(scope, None, {"jobs"})["root_path"] == ""


def test_forwarded_headers_do_not_stand_in_for_a_token(service):
    assert service.get("/", headers={"Host": "elsewhere.example", "X-Forwarded-Host": "localhost"}).status_code == 403
    rebound = {"X-Forwarded-Host": "a.example", "Origin": "http://a.example", "Sec-Fetch-Site": "same-origin"}
    assert service.submit(headers=rebound).status_code == 403
