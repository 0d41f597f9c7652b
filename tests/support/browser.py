"""A real browser, which reaches nothing but the pages that it is sent to."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.service import PATIENCE_SECONDS, need_program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WINDOW = {"width": 1400, "height": 900}
expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@contextmanager
def chromium():
    program = need_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A test fails if a script raises, if the content policy has to block something, or if another host is asked."""
    faults = []
    with browser.new_context(viewport=WINDOW) as context:
        opened = context.new_page()
        opened.on("pageerror", faults.append)
        opened.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        opened.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "file:")) or faults.append(r.url))
        yield opened
    assert faults == []
