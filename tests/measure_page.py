"""Measures a model's report page in Chromium: python -m tests.measure_page NAME.onnx, with NAME.npz beside it.

The times run from asking a real service for the page, and are the medians of five loads.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.support.browser import WINDOW, chromium
from tests.support.service import Service

TIMES = """async () => {
    await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
    return [performance.getEntriesByName("first-contentful-paint")[0].startTime, performance.now()];
}"""


def load(browser, url):
    with browser.new_context(viewport=WINDOW) as context:
        page = context.new_page()
        size = page.goto(url).headers["content-length"]
        times = page.evaluate(TIMES)
        assert page.locator("#graph .box").count()
        return [*times, int(size)]


if __name__ == "__main__":
    model = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as data, Service(data) as service, chromium() as browser:
        job = service.submit(model, [model.with_suffix(".npz")]).json()
        nodes = service.get(job["report_url"]).json()["nodes"]
        verdict, whole, size = map(
            statistics.median, zip(*(load(browser, job["page_url"]) for _ in range(5)), strict=True)
        )
    print(f"{len(nodes)} nodes, {size / 1e6:.1f} MB: the verdict after {verdict:.0f} ms, all after {whole:.0f} ms")
